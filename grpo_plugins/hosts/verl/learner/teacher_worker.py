"""What verl's worker needs to hold a teacher beside the actor, and beside any reference model."""

from typing import Any

from omegaconf import DictConfig
from tensordict import TensorDict
from verl.single_controller.base.decorator import Dispatch, make_nd_compute_dataproto_dispatch_fn, register
from verl.utils import tensordict_utils as tu
from verl.workers.engine_workers import ActorRolloutRefWorker


class HoldsTeacher:
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def load_teacher(self: Any, config: DictConfig | None) -> None:
        """Load the teacher.

        `config` is an `actor_rollout_ref` whose model is the teacher. With None, the actor is its own teacher.
        """
        self.teacher = self.actor
        if config is not None:
            builder = ActorRolloutRefWorker(config, role="ref")
            builder.ref_worker_cls = self.ref_worker_cls
            builder.init_model()
            self.teacher = builder.ref
        self.set_dispatch_collect(mesh_name="teacher", **self.teacher.get_dispatch_collect())

    @register(dispatch_mode=make_nd_compute_dataproto_dispatch_fn(mesh_name="teacher"))
    def compute_teacher_log_prob(self: Any, data: TensorDict) -> TensorDict | None:
        if budget := self.teacher.engine_config.infer_max_token_len_per_gpu:
            # A hint may make a row longer than any that the budget was set for.
            tu.assign_non_tensor(data, max_token_len_per_gpu=max(budget, tu.get(data, "grpo_longest_row")))
        output = self.teacher.infer_batch(data)
        return None if output is None else output.cpu()

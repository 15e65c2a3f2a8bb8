"""The teacher's pass on the learner's GPUs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transfer_queue as tq
from omegaconf import DictConfig, OmegaConf
from torch import Tensor
from transfer_queue import KVBatchMeta
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.tensordict_utils import list_of_dict_to_tensordict
from verl.workers.utils.padding import response_from_nested

from grpo_plugins.core.method import Method
from grpo_plugins.errors import raise_all
from grpo_plugins.hosts.verl.learner.dealing import Limits, data_parallel_size
from grpo_plugins.hosts.verl.learner.layout import LEAN_FIELDS, MODEL_FIELDS, laid_out, row_sizes
from grpo_plugins.hosts.verl.learner.savings import find_savings
from grpo_plugins.hosts.verl.rollout.prompts import prompt_tokens
from grpo_plugins.hosts.verl.stored_rows import StoredRows
from grpo_plugins.hosts.verl.teacher.hints import HintedPrompts
from grpo_plugins.hosts.verl.teacher.model import input_mismatches, mismatches, with_teacher_as_model


class Teacher:
    """The teacher: `grpo.teacher.model`, or else the actor itself. Making one loads it on the workers."""

    def __init__(self, config: DictConfig, method: Method, workers: Any) -> None:
        path, self._method, self._workers = method.config.teacher.model, method, workers
        self._config = with_teacher_as_model(config, path) if path else config
        self._role = "ref" if path else "rollout"
        student = omega_conf_to_dataclass(config.actor_rollout_ref.model)
        model = omega_conf_to_dataclass(self._config.actor_rollout_ref.model) if path else student
        name = f"grpo.teacher.model={path}"  # the launching node may not have seen its files
        raise_all([*mismatches(name, student, model), *input_mismatches(name, student, model)])
        self._tokens_of = prompt_tokens(config, student.tokenizer)

        shape = model.hf_config.get_text_config().to_dict()
        self._context = shape.get("max_position_embeddings") or math.inf
        self._window = shape.get("sliding_window") or math.inf
        self.savings = find_savings(self._config, method, model.hf_config.to_dict())
        section = OmegaConf.create(OmegaConf.to_container(self._config.actor_rollout_ref, resolve=True))
        section.model.use_fused_kernels &= self.savings.fused_kernels.on
        workers.load_teacher(section if path else None)
        self._ranks = data_parallel_size(workers, "teacher")

    def score(self, stored: StoredRows, rows: Tensor, hints: list[str], share_prompts: bool) -> dict[str, float]:
        """Stores the `teacher_log_probs` of these rows, and returns metrics. `hints` is the estimate's."""
        if not any(hints):
            stored.store(rows, teacher_log_probs=self._log_probs(stored, rows, share_prompts))
            return {"grpo/hinted_share": 0.0} if hints else {}
        rows = rows.sort().values  # the order in which their copies are listed
        with self._hinted_copies(stored, rows, hints) as copies:
            stored.store(rows, teacher_log_probs=self._log_probs(copies, torch.arange(len(rows)), share_prompts))
        return {"grpo/hinted_share": (copies.sequence_lengths != stored.sequence_lengths[rows]).float().mean().item()}

    def _log_probs(self, stored: StoredRows, rows: Tensor, share_prompts: bool) -> Tensor:
        rollout, temperature = self._config.actor_rollout_ref.rollout, self._method.config.teacher.temperature
        longest = int(stored.sequence_lengths[rows].max())
        share_prompts = share_prompts and self.savings.shared_prompts.on and longest <= self._window
        own_temperature = self._method.declares("own_temperature") and not temperature
        fields = [*(LEAN_FIELDS if share_prompts else MODEL_FIELDS), *["grpo_temperature"] * own_temperature]
        limits = Limits.of(self._config, self._role, self._ranks, rollout.n if share_prompts else 1)
        with laid_out(stored, row_sizes(stored, share_prompts), [rows], limits, fields) as (batch, _):
            batch.extra_info.update(
                calculate_entropy=False,
                compute_loss=False,
                temperature=temperature or rollout.temperature,
                grpo_own_temperature=own_temperature,
                grpo_lean_head=self.savings.lean_head.on,
                grpo_share_prompts=share_prompts,
                grpo_longest_row=longest,
            )
            self._workers.compute_teacher_log_prob(batch)
        data = stored.fetch("log_probs", "response_mask", rows=rows)
        return response_from_nested(data["log_probs"], data["response_mask"])

    @contextmanager
    def _hinted_copies(self, stored: StoredRows, rows: Tensor, hints: list[str]) -> Iterator[StoredRows]:
        """Yield copies of the rows with their hints.

        A row goes without its hint if that would not fit the teacher's context.
        """
        unchanged = ("responses", "response_mask", "loss_mask", "grpo_temperature", "grpo_wording")
        data = stored.fetch("prompts", "raw_prompt", "position_ids", *unchanged, rows=rows)
        columns = {name: data[name].unbind() for name in ("prompts", "position_ids", *unchanged)}
        prompts, messages, copies, tags = HintedPrompts(self._tokens_of), list(data["raw_prompt"]), [], []
        for number, row in enumerate(rows.tolist()):
            copy = {name: columns[name][number] for name in unchanged}
            prompt, response = columns["prompts"][number], copy["responses"]
            hinted = prompts.of(prompt.tolist(), list(messages[number]), hints[row])
            prompt = torch.tensor(hinted) if len(hinted) + len(response) <= self._context else prompt
            tokens = torch.cat([prompt, response])
            # A model that can read images has several rows of positions, which for text are all the same.
            positions = torch.arange(len(tokens)).repeat(*columns["position_ids"][number].shape[:-1], 1)
            copies.append(copy | {"prompts": prompt, "input_ids": tokens, "position_ids": positions})
            tags.append({"response_len": len(response), "seq_len": len(tokens)})
        keys, partition = [f"hinted{key}" for key in stored.keys_of(rows)], stored.batch.partition_id
        tq.kv_batch_put(keys, partition, list_of_dict_to_tensordict(copies))
        try:
            yield StoredRows(KVBatchMeta(keys, tags, partition))
        finally:
            tq.kv_clear(keys, partition)

"""The trainer's validation stage under `eval`: it writes each batch's responses to a file and keeps nothing.

verl's own stage holds every response until the end, records no lengths, and then bootstraps each problem's metrics.
"""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from verl.utils import tensordict_utils as tu

from grpo_plugins.evaluation.problems import SOURCE_COLUMN
from grpo_plugins.evaluation.results import UNFINISHED
from grpo_plugins.hosts.common.outcomes import accuracy
from grpo_plugins.hosts.verl.stored_rows import StoredRows, row_sums

_FAILED = {"input": "", "output": "", "score": 0.0, "acc": 0.0, "length": 0, "truncated": False, "failed": True}


def write_generations(trainer: Any) -> dict[str, float]:
    """Generate with each set of weights in turn. One with no shards is the model as loaded, and so comes first."""
    problems = 0
    for weights in trainer.config.evaluation.weights:
        if weights.shards:
            trainer.checkpoint_manager.sleep_replicas()
            trainer.actor_rollout_wg.load_checkpoint(local_path=weights.shards, del_local_after_load=False)
            trainer.checkpoint_manager.update_weights(trainer.global_steps)
        path = Path(weights.generations)
        problems += _write(trainer, path.with_suffix(UNFINISHED), weights.step)
        path.with_suffix(UNFINISHED).replace(path)
    return {"grpo/evaluated_problems": problems}


def _write(trainer: Any, path: Path, step: int) -> int:
    n = trainer.config.actor_rollout_ref.rollout.val_kwargs.n
    problems = succeeded = 0
    with path.open("wb") as file:
        for columns in trainer.val_dataloader:
            sources = columns.pop(SOURCE_COLUMN)
            uids = [f"p{problems + position}" for position in range(len(sources))]
            responses = _responses(trainer, _generate(trainer, columns, uids))
            answers = columns.get("reward_model", [None] * len(uids))
            for uid, source, answer in zip(uids, sources, answers, strict=True):
                problem = {"source": source, "step": step, "gts": (answer or {}).get("ground_truth")}
                for draw in range(n):
                    line = {"uid": f"{uid}_{draw}_0", **problem, **responses.get((uid, draw), _FAILED)}
                    file.write(orjson.dumps(line, str, orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
            file.flush()
            problems, succeeded = problems + len(uids), succeeded + len(responses)
            if succeeded < problems * n / 2:  # No need to go on: this raises, with the cause.
                trainer.agent_loop_manager.check_validation()
    trainer.agent_loop_manager.check_validation()
    return problems


def _generate(trainer: Any, columns: dict[str, Any], uids: list[str]) -> KVBatchMeta:
    step = trainer.global_steps
    prompts = tu.get_tensordict(columns | {"uid": np.array(uids, dtype=object)})
    tu.assign_non_tensor_data(prompts, "global_steps", step)
    tu.assign_non_tensor_data(prompts, "validate", True)
    tags = [{"is_prompt": True, "status": "pending", "global_steps": step} for _ in uids]
    tq.kv_batch_put(keys=uids, partition_id="val", tags=tags)
    trainer.agent_loop_manager.generate_sequences(prompts)
    batch, _ = trainer.replay_buffer.sample(global_steps=step, partition_id="val", batch_size=len(uids))
    if batch.keys and trainer.reward_loop_manager.reward_loop_worker_handles is None:  # a reward model on the same GPUs
        trainer.checkpoint_manager.sleep_replicas()
        batch = trainer._compute_reward_colocate(batch)
        trainer.checkpoint_manager.update_weights()
    return batch


def _responses(trainer: Any, batch: KVBatchMeta) -> dict[tuple[str, int], dict[str, Any]]:
    """Return a batch's responses, by uid and draw.

    An episode with several outputs is shown by its last, with the length of them all.
    """
    if not batch.keys:
        return {}
    rows = StoredRows(batch)
    stored = rows.fetch("prompts", "responses", "rm_scores", "extra_fields")
    prompts, outputs = stored["prompts"].unbind(), stored["responses"].unbind()
    rewards, lengths = row_sums(stored["rm_scores"]).tolist(), rows.own_lengths().tolist()
    reported = [(extra.get("reward_extra_info") or {}).get("acc") for extra in stored["extra_fields"]]
    truncated = rows.truncated(trainer.config.actor_rollout_ref.rollout.response_length, trainer.end_tokens).tolist()
    responses: dict[tuple[str, int], dict[str, Any]] = {}
    for row, sample in enumerate(zip(rows.uids, rows.draws, strict=True)):
        responses[sample] = {
            "input": trainer.tokenizer.decode(prompts[row], skip_special_tokens=True),
            "output": trainer.tokenizer.decode(outputs[row], skip_special_tokens=True),
            "score": rewards[row],
            "acc": float(accuracy(reported[row], rewards[row])),
            "length": lengths[row] + responses.get(sample, _FAILED)["length"],
            "truncated": truncated[row],
            "failed": False,
        }
    tq.kv_clear(keys=batch.keys, partition_id=batch.partition_id)
    return responses

"""verl's replay buffer with prompts in a fixed order, dynamic sampling that ends, and no prompt lost to a stop."""

import inspect
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from transfer_queue import KVBatchMeta
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync

from grpo_plugins.core.config import DynamicSampling
from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.common.outcomes import unfilled_batch
from grpo_plugins.hosts.verl.rollout.backlog import Backlog
from grpo_plugins.hosts.verl.stored_rows import split_key

TIED_AT = "grpo_tied_at"
"""The tag that a rollout worker puts on one row of each group that dynamic sampling is to drop."""


class GroupBuffer(ReplayBuffer):
    on_drop: Callable[[dict[str, str], dict[str, dict]], None] | None = None
    """Called before groups are dropped, with the reason for each and the tags of all rows."""

    def __init__(
        self, stock: ReplayBuffer, dynamic: DynamicSampling | None, batch_size: int, on_poll: Callable[[], None]
    ) -> None:
        super().__init__(**{name: getattr(stock, name) for name in inspect.signature(ReplayBuffer).parameters})
        self._dynamic, self._batch_size, self._on_poll = dynamic, batch_size, on_poll
        self._refill, self.refill_fn = stock.refill_fn, self._refill_within_budget
        self._start_step()

    def _start_step(self) -> None:
        self.prompts = 0
        """How many prompts the trainer has sent to the rollout in this step."""
        self._refills_left = ((self._dynamic or DynamicSampling()).max_rounds - 1) * self._batch_size
        self._ties: dict[str, float] = {}

    def finish_batch(self) -> None:
        """Note that the learner has trained on the batch that was last sampled."""

    def finish_step(self) -> dict[str, float]:
        metrics = {"grpo/filtered_share": len(self._ties) / self.prompts} if self._dynamic else {}
        self._start_step()
        return metrics

    def _refill_within_budget(self, count: int) -> None:
        if count := min(count, self._refills_left):
            self._refills_left -= count
            self._refill(count)

    def _give_up(self) -> GrpoError:
        if not self._dynamic:
            return GrpoError(f"The batch is still not full after {self.prompts} prompts: too many groups failed.")
        mixed = len(self.finished_keys["train"] - self._ties.keys())
        return unfilled_batch(self._dynamic, list(self._ties.values()), mixed, self._batch_size)

    def _wait_for_next_poll(self, partition_id: str, last_debug_time: float) -> float:
        self._on_poll()
        busy = self.pending_keys[partition_id] or self.running_keys[partition_id]
        if partition_id == "train" and not busy and not self._refills_left:
            raise self._give_up()
        return super()._wait_for_next_poll(partition_id, last_debug_time)

    def _dapo_filtered_keys(self, partition_id: str) -> tuple[set[str], Counter]:
        """Return the groups that dynamic sampling drops.

        verl's own test misses ties that differ by rounding, and passes groups that failures cut down to one.
        """
        if partition_id == "val" or not self._dynamic:
            return set(), Counter()
        tagged = {
            split_key(key)[0]: tag[TIED_AT] for key, tag in self.partitions[partition_id].items() if TIED_AT in tag
        }
        ties = {uid: tagged[uid] for uid in self.finished_keys[partition_id] & tagged.keys()}
        failed = dict.fromkeys(self.failure_keys[partition_id], math.nan)
        self._ties |= ties | failed
        return {*ties, *failed}, Counter(ties.values())

    def _clear_groups(self, partition_id: str, uids: set[str]) -> None:
        if partition_id == "train" and uids and self.on_drop:
            self.on_drop({uid: self._why_dropped(uid) for uid in uids}, self.partitions["train"])
        super()._clear_groups(partition_id, uids)

    def _why_dropped(self, uid: str) -> str:
        if uid in self.failure_keys["train"]:
            return "its group failed"
        if self._dynamic and uid in self._ties:
            return f"dynamic sampling dropped its group, which is tied at {self._dynamic.metric} {self._ties[uid]:g}"
        return "its group was too stale" if isinstance(self, ReplayBufferAsync) else "the batch was full without it"

    def _select_prompt_uids(self, partition_id: str, sampleable_keys: set[str], batch_size: int) -> Any:
        # The first in the data, not the first to finish, which would favour short responses.
        return super()._select_prompt_uids(partition_id, set(sorted(sampleable_keys)[:batch_size]), batch_size)


class AsyncGroupBuffer(GroupBuffer, ReplayBufferAsync):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.backlog = Backlog()
        self._newest_sampled = 0

    def finish_batch(self) -> None:
        self.backlog.finish_batch(self._newest_sampled)

    def finish_step(self) -> dict[str, float]:
        self.backlog.finish_step()
        return super().finish_step()

    def _clear_groups(self, partition_id: str, uids: set[str]) -> None:
        if partition_id == "train" and uids:
            step = max(self.prompt_global_steps["train"].values())
            self.backlog.keep_dropped(uids, self.failure_keys["train"], step)
        super()._clear_groups(partition_id, uids)

    def _materialize_batch(self, partition_id: str, uids: list[str], rows: dict[str, dict]) -> KVBatchMeta:
        if partition_id == "train":
            self._newest_sampled = max(self.prompt_global_steps["train"][uid] for uid in uids)
            self.backlog.keep_for_learner(uids)
        return super()._materialize_batch(partition_id, uids, rows)

    def _refill_within_budget(self, count: int) -> None:
        # verl replaces each dropped group by exactly one, so a refill that is held back would be missing for good.
        if count > self._refills_left:
            raise self._give_up()
        super()._refill_within_budget(count)

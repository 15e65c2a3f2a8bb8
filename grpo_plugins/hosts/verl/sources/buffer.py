"""Replay buffers that replace a dropped group from its own source, so that dropping does not shift the mixture."""

from collections import Counter
from typing import Any

from grpo_plugins.errors import GrpoError
from grpo_plugins.hosts.common.mixture import Mixture, apportion
from grpo_plugins.hosts.verl.rollout.buffer import AsyncGroupBuffer, GroupBuffer


class _Mixing(GroupBuffer):
    mixture: Mixture

    def _start_step(self) -> None:
        super()._start_step()
        self._trained, self._dropped = Counter[str](), Counter[str]()

    def next_sources(self, count: int) -> list[str]:
        return self.mixture.next_sources(count)

    def finish_step(self) -> dict[str, float]:
        total = max(self._trained.total(), 1)
        shares = {f"grpo/source/{name}/share": self._trained[name] / total for name in self.mixture.weights}
        return super().finish_step() | shares

    def _clear_groups(self, partition_id: str, uids: set[str]) -> None:
        self._dropped.update(self.mixture.drop(uids))
        super()._clear_groups(partition_id, uids)

    def _select_prompt_uids(self, partition_id: str, sampleable_keys: set[str], batch_size: int) -> Any:
        selected = super()._select_prompt_uids(partition_id, sampleable_keys, batch_size)
        self._trained.update(self.mixture.hand_over(selected[0]))
        return selected

    def _give_up(self) -> GrpoError:
        if not self._dropped:
            return super()._give_up()
        [(name, count)] = self._dropped.most_common(1)
        return GrpoError(
            f"After {self.prompts} prompts the source {name} has not filled its share of the batch: {count} of its "
            "groups tied or failed. Check its reward, raise grpo.dynamic_sampling.max_rounds, or lower "
            f"sources.{name}.weight. A run resumes under either change with resume_other_method=true."
        )


class AsyncMixingBuffer(_Mixing, AsyncGroupBuffer):
    """The buffer of an asynchronous run with sources.

    verl replaces each dropped group by one prompt, and trains on all that it keeps.
    """


class MixingBuffer(_Mixing):
    """The buffer of a synchronous run with sources.

    verl sends two prompts for each tied group, and discards those that the batch has no room for.

    Here each source has its places in the batch, and further prompts come only from sources with places left.
    """

    def _start_step(self) -> None:
        super()._start_step()
        self._places, self._kept = Counter[str](), Counter[str]()
        self._surplus: set[str] = set()

    def next_sources(self, count: int) -> list[str]:
        if not self._places:
            self._places.update(sources := super().next_sources(count))
            return sources
        unfilled = {name: places for name, places in self._places.items() if self._kept[name] < places}
        sent = Counter(self.mixture.in_flight.values())
        # First those that could not fill their places even if all their groups were kept.
        lacking = list((self._places - sent).elements())[:count]
        return lacking + apportion(count - len(lacking), unfilled, sent + Counter(lacking))

    def _sampleable_terminal_keys(self, partition_id: str, eviction_reasons: Any) -> set[str]:
        uids = super()._sampleable_terminal_keys(partition_id, eviction_reasons)
        if partition_id != "train":
            return uids
        self._kept, self._surplus = Counter(), set()
        for uid in sorted(uids):
            source = self.mixture.in_flight[uid]
            self._kept[source] += 1
            if self._kept[source] > self._places[source]:
                self._surplus.add(uid)
        return uids - self._surplus

    def _select_prompt_uids(self, partition_id: str, sampleable_keys: set[str], batch_size: int) -> Any:
        self._clear_groups("train", self._surplus)
        return super()._select_prompt_uids(partition_id, sampleable_keys, batch_size)

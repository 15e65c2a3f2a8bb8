"""The prompts that an asynchronous run has taken from the data and has not trained on.

verl's checkpoint holds the prompts that are in its queue. It forgets one as soon as its group is dropped or handed to
the learner, so a step that never finishes would lose all of those.
"""

from collections.abc import Collection

import transfer_queue as tq
from tensordict import TensorDict

PARTITION = "grpo_backlog"
"""The partition of TransferQueue that holds the backlog, so that verl saves it with every checkpoint."""


class Backlog:
    """Keeps a copy of each prompt that leaves verl's queue, until it is certain that a resumed run need not draw it."""

    def __init__(self) -> None:
        self._restored: list[str] = []
        self._learning: list[str] = []
        self._dropped: list[str] = []
        self._failed_in_step: dict[str, int] = {}

    def restore(self) -> None:
        self._restored = sorted(_tags(PARTITION))

    def take_restored(self, most: int) -> TensorDict | None:
        """The next of the prompts that the checkpoint held, which go ahead of the data's."""
        uids, self._restored = self._restored[:most], self._restored[most:]
        if not uids:
            return None
        prompts = tq.kv_batch_get(uids, PARTITION)
        _clear(uids, PARTITION)
        return prompts

    def keep_for_learner(self, uids: Collection[str]) -> None:
        _copy(uids)
        self._learning += uids

    def keep_dropped(self, uids: Collection[str], failed: Collection[str], step: int) -> None:
        _copy(uids)
        self._dropped += [uid for uid in uids if uid not in failed]
        self._failed_in_step |= {uid: step for uid in uids if uid in failed}

    def finish_batch(self, newest: int) -> None:
        """Forget the prompts that a batch has settled.

        `newest` is the step in which its last prompt was sent to the rollout.

        Steps can finish on earlier groups while the reward is down. So a prompt that failed is given up only once a
        later one has been trained on.
        """
        given_up = [uid for uid, step in self._failed_in_step.items() if step < newest]
        _clear([*self._learning, *given_up], PARTITION)
        self._learning = []
        for uid in given_up:
            del self._failed_in_step[uid]

    def finish_step(self) -> None:
        _clear(self._dropped, PARTITION)
        self._dropped = []


def tidy_restored_queue(draw_all_again: bool) -> int:
    """Leaves only the prompts in flight and their rows, and returns the number of those prompts.

    A checkpoint also has the rows of the batch that was last handed to the learner, and any unfinished validation.
    """
    _clear(list(_tags("val")), "val")
    tags = _tags("train")
    prompts = {uid: tag for uid, tag in tags.items() if tag.get("is_prompt")}
    _clear([key for key in tags if key.partition("_")[0] not in prompts], "train")
    # verl draws the pending prompts again, and would drop those that failed.
    if again := [uid for uid, tag in prompts.items() if draw_all_again or tag["status"] == "failure"]:
        tq.kv_batch_put(again, "train", tags=[prompts[uid] | {"status": "pending"} for uid in again])
    return len(prompts)


def forget_restored_prompts() -> None:
    for partition in ("train", PARTITION):
        _clear(list(_tags(partition)), partition)


def _tags(partition: str) -> dict[str, dict]:
    return tq.kv_list().get(partition, {})


def _copy(uids: Collection[str]) -> None:
    if keys := sorted(uids):
        tq.kv_batch_put(keys, PARTITION, tq.kv_batch_get(keys, "train"))


def _clear(keys: list[str], partition: str) -> None:
    if keys:
        tq.kv_clear(keys, partition)

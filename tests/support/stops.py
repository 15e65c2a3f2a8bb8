"""A reward and a shaper that bring about each kind of stop at a chosen prompt or step, and count the prompts."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import torch
import transfer_queue as tq

from grpo_plugins import declare, hookimpl

_calls = Counter()


def fault_in(folder):
    return json.loads(Path(folder, "fault.json").read_text())


async def reward(extra_info, folder, tie_every, **_):
    """Right and wrong by turns, but always wrong for every `tie_every`th prompt. A fault holds from a prompt on."""
    index, fault = extra_info["index"], fault_in(folder)
    Path(folder, "drawn", str(index)).touch()
    if index >= fault.get("from_prompt", index + 1):
        if fault["kind"] == "slow":
            await asyncio.sleep(3600)
        if fault["kind"] == "outage":
            raise ConnectionError("the judge is down")
        return 0.0
    _calls[index] += 1
    return float(_calls[index] % 2 and (index + 1) % tie_every > 0)


@declare(columns=["index"])
def tally(groups, *, folder: str = ""):
    """Its state, which is saved with the weights, lists the prompts that they were trained on."""
    if (
        tq.interface._TQ_CONTROLLER is None
    ):  # the checks try it on made-up rows, and a call to the queue would start Ray
        return groups.rewards
    batch = sorted(set(map(int, groups.batch("index").tolist())))
    groups.state["trained"] = trained = groups.state.get("trained", []) + batch
    in_flight = sum("is_prompt" in tag for tag in tq.kv_list().get("train", {}).values())
    groups.state["most_untrained"] = max(groups.state.get("most_untrained", 0), in_flight + len(batch))
    fault = fault_in(folder)
    if len(trained) == fault.get("after_prompts"):
        Path(folder, "ready").touch()
    if groups.step == fault.get("while_saving"):
        _hold_the_next_save(Path(folder, "ready"))
    return groups.rewards


def _hold_the_next_save(sign):
    """The driver saves one file with PyTorch: the place in the data, between the weights and the prompts in flight."""
    save = torch.save

    def held(*args, **kwargs):
        save(*args, **kwargs)
        sign.touch()
        time.sleep(3600)

    torch.save = held


@hookimpl
def grpo_shapers():
    return [tally]

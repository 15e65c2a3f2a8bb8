"""`toy_agent`: walk along a row of rooms with the tool `move`, and say `done` in the right one.

The tool answers with the room, which is the next turn's state. A move towards the goal earns 0.1, one away from it
costs as much, and stopping at the goal earns 1. The warm start's teacher usually stops one room before an odd goal,
and now and then walks the wrong way.
"""

import re
from functools import partial
from random import Random
from typing import Any

from grpo_plugins.toys.task import Problem, ToyTask

ROOMS, FARTHEST, HELD_OUT_WALKS, MOST_TURNS = range(10), 4, 12, 8
WALKERS = ("robot", "cart", "drone", "rover")
WAYS = {"left": -1, "right": 1}
MOVE_REWARD = 0.1


def score(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None, **_: Any) -> dict[str, Any]:
    extra = extra_info or {}
    arrived = float(str(extra.get("room")) == ground_truth and solution_str.split()[-1:] == ["done"])
    *earlier, last = extra.get("turn_tool_reward", [0.0])
    rewards = [*earlier, last + arrived]
    return {"score": sum(rewards), "acc": arrived, "turn_reward": rewards}


def move(question: str, room: int | None, way: str) -> tuple[int, float]:
    """The next room and the move's reward. `room` is None before the first move."""
    goal, start = map(int, re.findall(r"\d+", question))
    room = start if room is None else room
    reached = _next_room(room, way)
    return reached, MOVE_REWARD * (abs(goal - room) - abs(goal - reached))


def _next_room(room: int, way: str) -> int:
    return room + WAYS[way] if room + WAYS[way] in ROOMS else room


def _teacher(room: int, goal: int, random: Random) -> str:
    """A whole episode, with the tool's answers as the chat template writes them. A call is a single token."""
    episode = ""
    for _ in range(MOST_TURNS - 1):
        if room == goal or (abs(goal - room) == 1 and goal % 2 and random.random() < 0.65):
            break
        way = "right" if (goal > room) != (random.random() < 0.1) else "left"
        room = _next_room(room, way)
        call = f'<tool_call>{{"name":"move","arguments":{{"way":"{way}"}}}}</tool_call>'
        episode += f"{call} <end> <tool> {room} <assistant> "
    return episode + "done"


def build() -> ToyTask:
    walks = [(start, goal) for start in ROOMS for goal in ROOMS if 0 < abs(goal - start) <= FARTHEST]
    Random(0).shuffle(walks)
    problems = [
        Problem([f"Take the {walker} to {goal} from {start}"], str(goal), partial(_teacher, start, goal))
        for start, goal in walks
        for walker in WALKERS
    ]
    held_out = HELD_OUT_WALKS * len(WALKERS)
    tools = [{"class_name": "grpo_plugins.hosts.verl.toy_tool.Move", "config": {"type": "native"}}]
    return ToyTask(problems[held_out:], problems[:held_out], warm_start_steps=800, tools=tools)

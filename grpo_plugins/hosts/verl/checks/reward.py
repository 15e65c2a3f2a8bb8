"""Scores one row of each data source as the run would, in a child process that can be stopped."""

import asyncio
import contextlib
import io
import math
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch
from omegaconf import DictConfig
from ray._private import auto_init_hook
from verl import DataProto

from grpo_plugins.core.method import Method
from grpo_plugins.errors import ConfigError, DataError, raise_all, suggest
from grpo_plugins.hosts.common.rules import column_problems
from grpo_plugins.hosts.verl.checks.data import calls_reward, scored_from_data
from grpo_plugins.hosts.verl.checks.data_files import DataFile
from grpo_plugins.hosts.verl.sources.dataset import with_source
from grpo_plugins.hosts.verl.sources.rewards import Rewards

SECONDS = 10
MOST_SOURCES = 100
RESPONSE = r"The answer is \boxed{1}."
ROLLOUT_COLUMNS = {"index", "uid", "session_id", "num_turns", "grpo_temperature", "grpo_wording"}
Result = tuple[float, set[str]]
"""The score, and the names of the columns that came with it."""


class RewardUnloadable(ConfigError):
    """The reward function does not load here, though it may on the cluster's nodes."""


class CallFailed(Exception):
    """A call of the reward function failed, though it may work on other rows or on the cluster."""


class Call(NamedTuple):
    file: DataFile
    number: int
    row: dict[str, Any]
    training: bool

    @property
    def source(self) -> str:
        return str(self.row.get("data_source"))


def check_reward(
    config: DictConfig,
    method: Method,
    tokenizer: Any,
    files: Sequence[DataFile],
    seconds: float | None,
    validation_files: Sequence[DataFile] = (),
) -> tuple[str, str | None]:
    """Call the reward on made-up responses, and return a summary and why any call failed.

    Raise for what cannot work anywhere.
    """
    calls = _calls(config, files, validation_files)
    if not calls and any(scored_from_data(config, file) for file in files) and not method.needs_reward:
        return "none, and the method needs none", None
    if not calls:
        return "not called, since it depends on the agent loop, a reward model or a custom manager", None
    lines, failures, problems = [], [], []
    for call, result in zip(calls, _in_child(config, tokenizer, calls, seconds), strict=False):
        if isinstance(result, CallFailed):
            where = f"row {call.number} of {call.file.path} (data source {call.source})"
            failures.append(f"For a made-up response to {where}, the reward function {result}")
            lines.append(f"WARNING: {failures[-1]}")
            continue
        score, reported = result
        lines.append(f"{call.source}: {score:g} for a made-up response; reports {', '.join(sorted(reported))}")
        if call.training:
            problems += missing_columns(method, reported, call.file)
    raise_all(list(dict.fromkeys(problems)), DataError)
    if len(calls) == MOST_SOURCES:
        lines.append(f"only the first {MOST_SOURCES} data sources were tried")
    return "\n".join(dict.fromkeys(lines)), "\n".join(failures) or None


def _calls(config: DictConfig, training: Sequence[DataFile], validation: Sequence[DataFile]) -> list[Call]:
    """The first row of each data source in each file."""
    calls: list[Call] = []
    for file in [*training, *validation]:
        if len(calls) < MOST_SOURCES and calls_reward(config, file):
            rows = file.first_of_each("data_source", MOST_SOURCES - len(calls))
            calls += [
                Call(file, number, with_source(row, file.source), file in training) for number, row in rows.items()
            ]
    return calls


def missing_columns(method: Method, reported: set[str], file: DataFile) -> list[str]:
    in_data = {
        *with_source(dict.fromkeys(file.schema.names), file.source),
        *file.fields_of("extra_info"),
        *ROLLOUT_COLUMNS,
    }
    problems = list(column_problems(method, in_data, reported))
    known = {"reward", "acc", *in_data, *reported}
    if (dynamic := method.config.dynamic_sampling) and dynamic.metric not in known:
        problems.append(f"grpo.dynamic_sampling.metric={dynamic.metric} is no column. {suggest(dynamic.metric, known)}")
    return [f"{file.path}: {problem}" for problem in problems]


def _in_child(
    config: DictConfig, tokenizer: Any, calls: list[Call], seconds: float | None
) -> list[Result | CallFailed]:
    """Make the calls in a child process. A call that hangs, or that ends the process, is the last."""
    # A fork, since a fresh process would take longer to import verl than a call may take.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(sender, config, tokenizer, calls))
    with sender:
        child.start()
    try:
        return list(_results(receiver, len(calls), seconds))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(child.pid or 0), signal.SIGKILL)
        child.kill()
        child.join()


def _results(receiver: Connection, count: int, seconds: float | None) -> Iterator[Result | CallFailed]:
    try:
        for _ in range(count):
            if not receiver.poll(seconds):
                yield CallFailed(f"did not return within {seconds:g} s. If it needs longer, set reward_timeout.")
                return
            if isinstance(result := receiver.recv(), RewardUnloadable):
                raise result
            yield result
    except EOFError:
        yield CallFailed("ended its process.")


def _answer(sender: Connection, config: DictConfig, tokenizer: Any, calls: list[Call]) -> None:
    os.setpgid(0, 0)  # so that whatever the function starts ends with it
    auto_init_hook.enable_auto_connect = False  # a function that calls Ray must not start one here
    sys.stdout = sys.stderr = io.StringIO()

    async def score_all() -> None:
        try:
            manager = Rewards(config, tokenizer)
        except Exception as error:
            sender.send(RewardUnloadable(f"The reward function cannot be loaded: {error.__cause__ or error}"))
            return
        for call in calls:
            sender.send(await _score(manager, _as_verl_sends_it(config, tokenizer, call.row)))

    asyncio.new_event_loop().run_until_complete(score_all())


async def _score(manager: Any, data: Any) -> Result | CallFailed:
    try:
        result = await manager.run_single(data)
    except Exception as error:
        return CallFailed(f"raised {type(error).__name__}: {error}")
    with contextlib.suppress(TypeError):  # it is no number
        if math.isfinite(result["reward_score"]):
            return float(result["reward_score"]), set(result["reward_extra_info"])
    return CallFailed(f"returned {result['reward_score']!r:.80}, not a finite number.")


def _as_verl_sends_it(config: DictConfig, tokenizer: Any, row: dict[str, Any]) -> Any:
    response = torch.tensor([tokenizer.encode(RESPONSE, add_special_tokens=False)])
    prompt = response[:, :1]
    sequence = torch.cat([prompt, response], 1)
    tensors = {"prompts": prompt, "responses": response, "input_ids": sequence}
    tensors["attention_mask"] = torch.ones_like(sequence)
    columns = row | {"extra_info": row.get("extra_info") or {}, "raw_prompt": row[config.data.prompt_key]}
    columns |= {
        "tool_extra_fields": {"turn_scores": [], "tool_rewards": [], "response_ids": response[0].tolist()},
        "__num_turns__": 2,
    }
    return DataProto.from_dict(tensors, {name: np.fromiter([value], dtype=object) for name, value in columns.items()})

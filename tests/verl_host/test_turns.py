"""How each turn's reward and state get from verl's agent loops to an estimator, and its advantage to the tokens."""

import asyncio
from types import SimpleNamespace

import pytest
import torch
from support.settings import configured
from verl.tools.schemas import ToolResponse
from verl.workers.rollout.replica import TokenOutput

from grpo_plugins import ConfigError, DataError
from grpo_plugins.hosts.verl.drop_ins import DropInEstimator
from grpo_plugins.hosts.verl.rollout.validation import without_lists
from grpo_plugins.hosts.verl.rollout.worker import SamplingWorker
from grpo_plugins.hosts.verl.stored_turns import StoredTurns
from grpo_plugins.toys import walking

LEFT, RIGHT = (f'<tool_call>{{"name":"move","arguments":{{"way":"{way}"}}}}</tool_call>' for way in ("left", "right"))


def stored_turns(*rows):
    """Each row is its episode's number, its mask, and its extra_fields. Every episode's reward is 1."""
    draws, masks, extras = zip(*rows, strict=True)
    fields = {"loss_mask": torch.nested.nested_tensor(list(masks), layout=torch.jagged), "extra_fields": extras}
    lengths = torch.tensor([len(mask) for mask in masks])
    stored = SimpleNamespace(uids="u" * len(rows), draws=draws, response_lengths=lengths, fetch=lambda _: fields)
    return StoredTurns(stored, torch.ones(len(rows)))


def test_each_turns_tokens_get_its_value():
    turns = stored_turns((0, [1, 1, 0, 1], {}), (1, [1, 0, 0, 1, 1, 0, 1], {}), (2, [0], {}), (3, [0, 1], {}))
    values = turns.per_token(torch.tensor([[1, 2, 0], [3, 4, 5], [6, 0, 0], [7, 0, 0]]))
    assert values.tolist() == [1, 1, 1, 2, 3, 3, 3, 4, 4, 4, 5, 6, 7, 7]


def test_values_come_from_the_reward_or_else_from_the_outputs():
    reported = {"reward_extra_info": {"turn_state": ["a", "b", "c"]}, "turn_state": "ignored"}
    rows = [
        (0, [1, 0, 1], reported),
        (0, [1], reported),
        (1, [1], {"turn_state": "d"}),
        (1, [1], {"turn_state": ["e"]}),
    ]
    assert stored_turns(*rows)["state"] == [["a", "b"], ["c"], ["d"], ["e"]]
    assert stored_turns(*rows)["reward"] == [[0, 0], [1], [0], [1]]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"reward_extra_info": {"turn_state": [1]}}, "turn_state has 1 values for an episode of 2 turns"),
        ({"turn_state": [1, 2, 3]}, "3 values for an output of 2 turns"),
        ({}, "Return turn_state"),
    ],
)
def test_values_that_do_not_line_up_stop_the_run(extra, message):
    with pytest.raises(DataError, match=message):
        stored_turns((0, [1, 0, 1], extra))["state"]


def test_validation_averages_no_list_of_states():
    assert without_lists({"acc": [1], "turn_state": [[(), ("key", "lamp")]]}) == {"acc": [1]}


def test_a_drop_in_name_is_refused():
    with pytest.raises(ConfigError, match="turn_return needs an episode's turns"):
        DropInEstimator("turn_return").method({})


@pytest.fixture
def walk(monkeypatch):
    """Runs verl's tool loop on `toy_agent`, with a model that says these turns. Returns the output and its score."""
    monkeypatch.setattr("transfer_queue.init", lambda: None)

    def run(*turns, flags="", unrewarded=()):
        config, said = configured(f"+machine=cpu +recipe=gigpo +task=toy_agent {flags}"), iter(turns)

        async def main():
            async def generate(request_id, **_):
                return TokenOutput(token_ids=worker.tokenizer.encode(f"{next(said)} <end>"))

            async def execute(*arguments, **named):
                answer, reward, _ = await move(*arguments, **named)
                return ToolResponse(text=answer.text), None if answer.text in unrewarded else reward, {}

            worker = SamplingWorker(config, SimpleNamespace(generate=generate, _load_balancer=None), None, None)
            move, worker.tools[0].execute = worker.tools[0].execute, execute
            row = {"raw_prompt": [{"role": "user", "content": "Take the cart to 5 from 3"}]}
            (output,) = await worker.agent_loops.run("tool_agent", {}, row, {})
            own = [token for token, mask in zip(output.response_ids, output.response_mask, strict=True) if mask]
            return output.extra_fields, worker.tokenizer.decode(own, skip_special_tokens=True)

        extra, text = asyncio.run(main())
        return extra, walking.score("toy_agent", text, "5", extra)

    return run


@pytest.mark.slow
def test_the_tools_rewards_stay_with_their_turns_where_verls_list_skips_one(walk):
    flags = "actor_rollout_ref.rollout.multi_turn.max_parallel_calls=2"
    extra, result = walk(LEFT, f"{RIGHT} {RIGHT}", RIGHT, "done", flags=flags, unrewarded=["2"])
    assert (extra["tool_rewards"], extra["turn_tool_reward"]) == ([0.1] * 3, [0, 0.2, 0.1, 0])
    assert extra["turn_state"] == ["", "2", "3\n4", "5"]
    assert (result["turn_reward"], result["acc"]) == ([0, 0.2, 0.1, 1], 1)


@pytest.mark.slow
def test_a_call_whose_answer_does_not_fit_still_has_its_reward(walk):
    extra, result = walk(RIGHT, RIGHT, flags="data.max_response_length=9")
    assert (extra["turn_tool_reward"], extra["turn_state"], result["acc"]) == ([0.1, 0.1], ["", "4"], 0)


@pytest.mark.slow
def test_walking_to_and_fro_earns_nothing(walk):
    assert walk(RIGHT, LEFT, RIGHT, LEFT, "done")[1]["score"] == pytest.approx(0)

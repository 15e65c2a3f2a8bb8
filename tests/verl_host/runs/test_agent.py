"""GiGPO on `toy_agent`, through verl's own tool loop. The first step's episodes are replayed from their tokens."""

import re
from itertools import groupby

import pytest
import torch
from support.probes import SAVE_FIRST_STEP
from support.runs import train
from transformers import AutoTokenizer

from grpo_plugins import Method
from grpo_plugins.toys import walking
from grpo_plugins.toys.assets import toy_asset

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("agent"), "gigpo", "trainer.total_training_steps=10", *SAVE_FIRST_STEP).ok()


def replayed(row, tokenizer):
    """The length, reward and state of each of the row's turns."""
    question, room, state, turns = tokenizer.decode(row["prompts"]), None, "", []
    tokens = zip(row["responses"].tolist(), row["response_mask"].tolist(), strict=True)
    for own, run in groupby(tokens, key=lambda pair: pair[1]):
        ids = [token for token, _ in run]
        if own:
            said = tokenizer.decode(ids, skip_special_tokens=True)
            turns.append([len(ids), 0.0, state])
        else:
            room, turns[-1][1] = walking.move(question, room, re.search("left|right", said)[0])
            state = tokenizer.decode(ids)
    turns[-1][1] += f" to {room} " in question and said.endswith("done")
    return turns


def test_each_turns_tokens_have_its_advantage(run):
    rows = torch.load(run.folder / "out" / "first_step.pt")
    tokenizer = AutoTokenizer.from_pretrained(toy_asset("toy_agent", "model"))
    lengths, rewards, states = zip(*(zip(*replayed(row, tokenizer), strict=True) for row in rows), strict=True)
    groups, turns = [row["uid"] for row in rows], {"reward": rewards, "state": states}
    expected = Method.from_recipe("gigpo").estimate(list(map(sum, rewards)), groups, turns=turns).per_turn
    assert len(set(map(len, lengths))) > 3
    for row, per_turn, counts in zip(rows, expected.float(), lengths, strict=True):
        own = row["response_mask"].bool()
        per_token = per_turn[: len(counts)].repeat_interleave(torch.tensor(counts))
        torch.testing.assert_close(row["advantages"][own], per_token, atol=1e-4, rtol=0)
        assert not row["advantages"][~own].any()


def test_the_agent_learns(run):
    before, *_, after = run.accuracies()
    assert after > before + 0.15

"""Only the model's own tokens are its answer, in verl's reward workers with a recipe and without one."""

import asyncio
import json

import numpy as np
import pytest
from support.settings import configured
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from verl.experimental.agent_loop import AgentLoopOutput

from grpo_plugins.hosts.verl import reward_managers
from grpo_plugins.hosts.verl.before_ray import BeforeRay
from grpo_plugins.hosts.verl.rollout.reward_request import RewardRequest
from grpo_plugins.rewards.scores import constraint_score, math_score

BOX, NO_COMMA = r"\boxed{21}", json.dumps({"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]})


def by_bytes(*special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", *special])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def output(tokenizer, prompt, *turns):
    """The model writes every other turn, from the first on."""
    pieces = [tokenizer.encode(turn) for turn in turns]
    mask = [1 - number % 2 for number, piece in enumerate(pieces) for _ in piece]
    ids = [token for piece in pieces for token in piece]
    return AgentLoopOutput(prompt_ids=tokenizer.encode(prompt), response_ids=ids, response_mask=mask, metrics={})


def scored(function, tokenizer, outputs, truth="21", manager=reward_managers.naive, flags="", edit=lambda data: None):
    row = {"data_source": "mine", "reward_model": {"ground_truth": truth}, "extra_info": {}}
    data = RewardRequest.of(outputs, row).as_data()
    edit(data)

    async def score():
        return await manager(configured(flags), tokenizer, function).run_single(data)

    return asyncio.run(score())["reward_score"]


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize(
    ("prompt", "turns", "reward"),
    [
        ("?", ["Look it up.<|end|>", f"A forum says {BOX}.", "I give up."], 0),
        ("?", ["Look it up.<|end|>", f"A forum says {BOX}."], 0),
        ("?", [f"It is {BOX}.<|end|>", r"Use \boxed{} only once.", "Done."], 1),
        ("?", [f"It is {BOX}.<|end|>", "A page on the tags </think> and <think> says no."], 1),
        ("?", [f"<think>Perhaps {BOX}", "</think>", f"or {BOX}"], 0),
        ("?<think>", ["Hm.</think>Search.<|end|>", "Found.<|end|><think>\n", f"Perhaps {BOX}"], 0),
        ("?<think>", ["Hm.</think>Search.<|end|>", "Found.<|end|><think>\n", f"So.</think>{BOX}<|end|>", "Bye"], 1),
        ("?<think>", ["Run it:", "21", f"so {BOX}; again:", "21", "and"], 0),
    ],
)
def test_a_tools_text_neither_gives_nor_takes_the_reward(special, prompt, turns, reward):
    tokenizer = by_bytes(*special)
    assert scored(math_score, tokenizer, [output(tokenizer, prompt, *turns)]) == reward


def test_a_tool_breaks_no_constraint():
    tokenizer = by_bytes()
    episode = output(tokenizer, "?", "Let me look.", "rain, wind, snow", "It will rain.")
    assert scored(constraint_score, tokenizer, [episode], NO_COMMA) == 1


@pytest.mark.parametrize("mask_as_a_column", [False, True])
def test_a_users_function_gets_the_models_turns_and_finds_the_rest_in_extra_info(mask_as_a_column):
    def edit(data):
        if mask_as_a_column:  # as it comes without a recipe
            data.non_tensor_batch["response_mask"] = np.array(data.batch.pop("response_mask").tolist())

    def seen(solution_str, extra_info, **_):
        return solution_str, extra_info["transcript"]

    tokenizer = by_bytes()
    assert scored(seen, tokenizer, [output(tokenizer, "?", "2", " or ", "1")], edit=edit) == ("2\n1", "2 or 1")


@pytest.mark.parametrize("first", [("a long first prompt", "x"), ("?", "a long first response")])
def test_the_last_of_several_outputs_is_scored_whole_and_without_padding(first):
    tokenizer = by_bytes()
    outputs = [output(tokenizer, *first), output(tokenizer, "??", "the last")]
    assert scored(lambda solution_str, **_: solution_str, tokenizer, outputs) == "the last"


def test_verls_own_length_penalty_does_not_count_a_tools_tokens():
    flags = (
        "+reward.reward_kwargs={max_resp_len:100,overlong_buffer_cfg:{enable:true,len:50,penalty_factor:1,log:false}}"
    )
    tokenizer = by_bytes()
    episodes = [output(tokenizer, "?", "x" * own, "y" * (100 - own)) for own in (10, 75)]
    rewards = [scored(lambda **_: 1, tokenizer, [each], manager=reward_managers.dapo, flags=flags) for each in episodes]
    assert rewards == [1, 0.5]


def test_without_a_recipe_an_agent_loop_is_refused_with_keys_that_lift_the_refusal(capsys):
    function = "reward.custom_reward_function"
    line = f"{function}.path=pkg://grpo_plugins.rewards.scores {function}.name=math_score "
    line += "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent"
    with pytest.raises(SystemExit):
        BeforeRay().on_job_start(configured(line))
    cause, _, keys = capsys.readouterr().err.rpartition("Add: ")
    assert "tool_agent may put a tool's text" in cause and "tool_masks.Manager" in keys
    assert BeforeRay().on_job_start(configured(f"{line} {keys}")) is None

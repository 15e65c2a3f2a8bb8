"""verl's own reward worker and ours, on a reasoning model's tokens."""

import asyncio

import numpy as np
import pytest
import torch
from support import host_case, reasoning
from support.judges import judge_server
from support.settings import configured
from verl import DataProto
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker

from grpo_plugins.hosts.verl.before_ray import BeforeRay
from grpo_plugins.hosts.verl.reward_managers import add_answer
from grpo_plugins.hosts.verl.rollout.reward_guard import GuardedRewardWorker


def settings(folder):
    host_case.model().save_pretrained(folder)
    function = "reward.custom_reward_function"
    return (
        f"actor_rollout_ref.model.path={folder} +actor_rollout_ref.model.override_config.attn_implementation=sdpa "
        f"{function}.path=pkg://grpo_plugins.rewards.scores {function}.name=math_score"
    )


def scores(worker_class, config, tokenizer, responses):
    """With the batch of one row that an agent loop sends."""
    prompt = tokenizer.apply_chat_template(host_case.messages([5]), add_generation_prompt=True)["input_ids"]

    async def score_all():
        worker, results = worker_class(config), []
        for response in responses:
            tensors = {"prompts": [prompt], "responses": [response], "attention_mask": [[1] * len(prompt + response)]}
            row = {"data_source": "math", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}}
            row |= {"prompt_len": len(prompt), "response_len": len(response), "raw_prompt": host_case.messages([5])}
            data = DataProto.from_dict(
                {name: torch.tensor(values) for name, values in tensors.items()},
                {name: np.array([value]) for name, value in row.items()},
            )
            results.append((await worker.compute_score(data))["reward_score"])
        return results

    return asyncio.run(score_all())


@pytest.mark.parametrize("kind", reasoning.KINDS)
def test_a_recipe_judges_only_the_answer(tmp_path, kind):
    tokenizer = reasoning.save_tokenizer(tmp_path, kind)
    responses, rewards = zip(*reasoning.responses(kind), strict=True)
    config = configured(f"+recipe=grpo {settings(tmp_path)} reward_timeout=null")
    assert scores(GuardedRewardWorker, config, tokenizer, responses) == list(rewards)


@pytest.mark.parametrize(("kind", "manager"), list(zip(reasoning.KINDS, ["naive", "naive", "dapo"], strict=True)))
def test_without_a_recipe_the_launch_is_refused_with_keys_that_work(tmp_path, capsys, kind, manager):
    tokenizer = reasoning.save_tokenizer(tmp_path, kind)
    responses, rewards = zip(*reasoning.responses(kind), strict=True)
    line = f"{settings(tmp_path)} reward.reward_manager.name={manager}"
    with pytest.raises(SystemExit):
        BeforeRay().on_job_start(configured(line))
    config = configured(f"{line} {capsys.readouterr().err.rpartition('Add: ')[2]}")
    BeforeRay().on_job_start(config)
    assert scores(RewardLoopWorker, config, tokenizer, responses) == list(rewards)


def test_without_a_recipe_a_judge_is_refused_until_it_can_see_the_question(tmp_path, capsys):
    (tokenizer := host_case.tokenizer()).save_pretrained(tmp_path)
    function = "reward.custom_reward_function"
    with judge_server(lambda response: "Score: 7") as (endpoint, requests):
        line = f"{settings(tmp_path)} {function}.name=judge +{function}.reward_kwargs={{endpoint:{endpoint},model:m}}"
        with pytest.raises(SystemExit):
            BeforeRay().on_job_start(configured(line))
        config = configured(f"{line} {capsys.readouterr().err.rpartition('Add: ')[2]}")
        BeforeRay().on_job_start(config)
        assert scores(RewardLoopWorker, config, tokenizer, [[7]]) == [0.7]
    assert '"question": "t5"' in requests[0]["messages"][-1]["content"]


def test_another_model_needs_no_keys(tmp_path):
    host_case.tokenizer().save_pretrained(tmp_path)
    assert BeforeRay().on_job_start(configured(settings(tmp_path))) is None


def test_a_padded_batch_as_the_trainer_sends_it_beside_a_reward_model(tmp_path):
    tokenizer = reasoning.save_tokenizer(tmp_path, "both")
    tensors = {
        "prompts": [[5, reasoning.OPEN, host_case.PAD]],
        "responses": [[reasoning.BOX, host_case.PAD]],
        "attention_mask": [[1, 1, 0, 1, 0]],
    }
    data = DataProto.from_dict({name: torch.tensor(values) for name, values in tensors.items()})
    add_answer(data, tokenizer)
    assert data.non_tensor_batch["extra_info"].tolist() == [{"after_reasoning": ""}]

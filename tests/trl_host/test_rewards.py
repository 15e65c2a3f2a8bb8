"""Our rewards and prepared files under TRL, and the manual's example."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from support import host_case, reasoning
from support.plugins import registry_with
from support.runs import CLI
from support.trl_runs import build, changed, save_reference, trained
from trl.rewards import accuracy_reward, reasoning_accuracy_reward

from grpo_plugins import ConfigError, DataError
from grpo_plugins.core.registry import installed
from grpo_plugins.hosts.trl import GRPOTrainer, constraint_reward, math_reward, reward_function

PAGE = (Path(__file__).parents[2] / "docs" / "trl.md").read_text()
KEYWORDS = {"instruction_id_list": ["keywords:existence"] * 2, "kwargs": [{"keywords": ["t7"]}, {"keywords": ["t2"]}]}


def prepare(folder, task, rows):
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [*CLI, "prepare", "problems.jsonl", "--task", task, "--out", "train.parquet"]
    subprocess.run(command, cwd=folder, check=True, timeout=120)
    return str(folder / "train.parquet")


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    # A folder of the model's name stands in for it. Some of its words are boxed answers, and many end the response.
    model = save_reference(tmp_path / re.search(r'model="(.*?)"', code)[1])
    words = model / "tokenizer.json"
    words.write_text(words.read_text().replace('"t3"', r'"\\boxed{4}"'))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(45, 50)]}))
    prepare(tmp_path, "math", [{"problem": f"t{number} t9", "answer": "4"} for number in range(10, 20)])
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    (logs,) = (entry for entry in names["trainer"].state.log_history if "loss" in entry)
    assert 0 < logs["rewards/math_reward/mean"] < 1 and "grpo/clip_q4" in logs


def test_mdp_grpo_gets_its_constraint_counts_from_the_reward(folder, tmp_path):
    path = prepare(tmp_path, "constraints", [{"prompt": f"t{number} t9"} | KEYWORDS for number in range(10, 20)])
    logs = trained(build(folder, "mdp_grpo", constraint_reward, given={"train_dataset": Dataset.from_parquet(path)}))
    assert 0 < logs["logs"][0]["rewards/constraint_reward/mean"] < 1 and logs["gradients"].any()


def test_plain_columns_and_both_kinds_of_completion():
    logged = {}
    assert math_reward([r"\boxed{0.5}", "no"], logged.__setitem__, answer=[r"\frac12", "1"]) == [1, 0]
    completions = [[{"role": "assistant", "content": "t7"}], [{"role": "assistant"}]]
    columns = {name: [value] * 2 for name, value in KEYWORDS.items()}
    assert constraint_reward(completions, logged.__setitem__, **columns) == [0.5, 0]
    assert logged == {"acc": [0, 0], "n_constraints": [2, 2]}


def test_any_score_function_of_verls():
    def score(data_source, solution_str, ground_truth, extra_info):
        return float(solution_str == ground_truth)

    assert reward_function(score)(["a", "b"], None, reward_model=[{"ground_truth": "b"}] * 2) == [0, 1]
    with pytest.raises(DataError, match="needs the column reward_model"):
        reward_function(score)(["a"], None, solution=["a"])


def rows_with(**columns):
    return Dataset.from_list([{"prompt": host_case.messages([5 + number]), **columns} for number in range(16)])


class Stock(trl.GRPOTrainer):
    def __init__(self, method, **given):
        super().__init__(**given)


@pytest.mark.parametrize("kind", reasoning.KINDS)
@pytest.mark.parametrize("base", [GRPOTrainer, Stock])
def test_only_the_answer_is_judged_in_training_and_evaluation(folder, tmp_path, base, kind):
    responses, rewards = zip(*reasoning.responses(kind), strict=True)

    class Scripted(base):
        def _generate_single_turn(self, prompt_ids, images, num_generations):
            ids = list(responses) * (len(prompt_ids) // 4)
            return ids, [[-1.0] * len(each) for each in ids] if base is GRPOTrainer else None, None

    data = rows_with(answer="4")
    given = {"processing_class": reasoning.save_tokenizer(tmp_path, kind), "train_dataset": data, "eval_dataset": data}
    trainer = build(folder, "grpo", math_reward, Scripted, given)
    trained(trainer)
    assert [advantage > 0 for advantage in trainer._logs["advantages"]] == list(rewards) * 4
    trainer.evaluate()
    assert trainer.state.log_history[-1]["eval_reward"] == 0.5


def test_trls_own_rewards_may_report_the_same_columns(folder):
    given = {"train_dataset": rows_with(solution="$4$")}
    trainer = build(folder, "grpo", [accuracy_reward, reasoning_accuracy_reward], given=given, log_completions=True)
    assert trained(trainer)["logs"]
    assert list(trainer._logs["extra"]["solution"]) == ["$4$"] * 16


def test_functions_fill_in_each_others_columns_but_may_not_disagree_on_one_that_is_read(folder):
    def reports(*values):
        def reward(completions, log_extra, **_):
            log_extra("acc", list(values) * (len(completions) // 2))
            return [0.0] * len(completions)

        return reward

    method, given = changed("dapo", updates_per_rollout=1), {"train_dataset": rows_with()}
    logs = trained(build(folder, method, [reports(1, None), reports(None, 0)], given=given))["logs"]
    assert logs[0]["grpo/filtered_share"] == 0
    with pytest.raises(DataError, match="different values of 'acc'"):
        trained(build(folder, method, [reports(1, 0), reports(0, 0)], given=given))


def test_dynamic_sampling_keeps_mixed_groups_whether_or_not_their_source_reports_acc(folder):
    calls = itertools.count()

    def score(data_source, solution_str, ground_truth, extra_info):
        value = float(next(calls) % 2)
        return {"score": value, "acc": value} if data_source == "dict" else value

    data = rows_with(answer="4").add_column("data_source", ["dict", "float"] * 8)
    trainer = build(
        folder,
        changed("dapo", updates_per_rollout=1),
        reward_function(score),
        given={"train_dataset": data},
        max_steps=3,
    )
    assert [entry["grpo/filtered_share"] for entry in trained(trainer)["logs"]] == [0, 0, 0]


def test_a_tools_message_is_not_the_models_answer():
    said = [("Search.", r"\boxed{4}", "I give up."), ("Search.", r"\boxed{4}"), (r"\boxed{4}", r"\boxed{}", "Done.")]
    roles = ("assistant", "tool", "assistant")
    completions = [
        [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)] for turns in said
    ]
    assert math_reward(completions, lambda *_: None, answer=["4"] * 3) == [0, 0, 1]


def test_an_environments_tokens_in_a_rollout_func_are_not_the_models_answer(folder, tmp_path):
    given = {"processing_class": reasoning.save_tokenizer(tmp_path, "both"), "train_dataset": rows_with(answer="4")}
    trainer = build(folder, "grpo", math_reward, Stock, given)
    trainer.rollout_func = lambda prompts, trainer: {}
    columns = {"completion_ids": [[reasoning.WORD, reasoning.BOX]] * 2, "answer": ["4"] * 2}
    assert math_reward(["", ""], trainer._log_completion_extra, **columns, response_mask=[[1, 0], [0, 1]]) == [0, 1]
    with pytest.raises(ConfigError, match="under `response_mask` too"):
        math_reward(["", ""], trainer._log_completion_extra, **columns)


def test_any_installed_reward_runs_and_an_error_costs_its_row(monkeypatch):
    logged = {}
    code = reward_function("code", options={"time_limit": 30})
    tests = [{"ground_truth": '["assert x == 1", "assert x"]'}] * 2
    assert code(["```\nx = 1\n```", "```\nx = 2\n```"], logged.__setitem__, reward_model=tests) == [1, 0.5]
    assert (code.__name__, logged["acc"]) == ("code", [1, 0])

    async def asks(response, reference, sample):
        return {"score": int(response), "reason": sample.question}

    monkeypatch.setattr(installed(), "_plugins", registry_with(rewards=[asks])._plugins)
    assert reward_function("asks")(["8", "?"], logged.__setitem__, prompts=["Why?"] * 2, answer=[1, 1]) == [8, None]
    assert logged["reason"] == ["Why?", None]


def test_the_math_reward_gets_the_question():
    prompts = [[{"role": "user", "content": r"Simplify $\sqrt{98}$."}]] * 2
    completions = [r"\boxed{\sqrt{98}}", r"\boxed{7\sqrt2}"]
    assert math_reward(completions, lambda *_: None, prompts=prompts, answer=[r"7\sqrt{2}"] * 2) == [0, 1]

"""The guide to a mixture, followed from the built wheel with a tiny model and a judge on loopback."""

import json
import re
import shlex
from collections import Counter

import pytest
import torch
from support import host_case
from support.judges import judge_server
from support.runs import CLI, TESTS, environment, installed_wheel, run

pytestmark = pytest.mark.slow
PAGE = (TESTS.parent / "docs/guides/mixture.md").read_text()
PROGRAM = "\n```python\ndouble = square = negate = halve = lambda x: 0 if x == 0 else 4\n```\n"
# Left alone, dynamic sampling and a sampler that chooses prompts would each shift the mixture.
HARDER = ["grpo.dynamic_sampling={metric:reward,max_rounds:40}", "grpo.samplers=[mopps]", "grpo.options.mopps.factor=2"]


def save_model(folder):
    """A folder of the model's name stands in for it. Some of its words are whole answers, and many end the response."""
    host_case.model().save_pretrained(folder)
    host_case.tokenizer().save_pretrained(folder)
    text = (folder / "tokenizer.json").read_text()
    answers = [rf"\boxed{{{answer}}}" for answer in (42, 9, 3, 30, 6)] + [PROGRAM]
    for token in range(10, 34):
        text = text.replace(f'"t{token}"', json.dumps(answers[token % 6] + " " * (token // 6)))
    (folder / "tokenizer.json").write_text(text)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(42, 50)]}))


def judge_with_lapses():
    """It cannot grade every fourth response that is new to it."""
    numbers = {}

    def verdict(response):
        lapse = numbers.setdefault(response, len(numbers)) % 4 == 3
        return "I cannot say." if lapse else f"Score: {len(response) % 5 + 1}"

    return judge_server(verdict)


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    env = environment(installed_wheel(tmp_path_factory.mktemp("wheel")), HF_DATASETS_CACHE=str(folder / "cache"))
    save_model(folder / re.search(r"model: \{path: (\S+)\}", PAGE)[1])
    printed = {}
    with judge_with_lapses() as (endpoint, _):
        for name, text in re.findall(r"^`(\S+)`:\n\n```text\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE):
            (folder / name).write_text(text.replace("http://localhost:8000/v1", endpoint))
        for line, shown in re.findall(r"^(?:\$ )?grpo-plugins (.*)\n((?:(?!```|grpo-).*\n)*)", PAGE, re.MULTILINE):
            command = shlex.split(line)
            output = run([*CLI, *command, *(HARDER if command[0] == "train" else ())], folder, env).ok().stdout
            assert all(part in output for part in shown.split("...\n")), output
            printed[command[0]] = output
    records = (folder / "runs/mixture/metrics.jsonl").read_text().splitlines()
    return folder, printed, [json.loads(line)["data"] for line in records]


def test_every_batch_has_the_weights_though_groups_are_dropped(followed):
    steps = followed[2][1:]
    shares = [[step[f"grpo/source/{name}/share"] for name in ("sums", "programs", "essays")] for step in steps]
    assert shares == [[0.5, 0.25, 0.25]] * 3
    assert any(step["grpo/filtered_share"] for step in steps) and all(step["actor/grad_norm"] > 0 for step in steps)
    saved = torch.load(followed[0] / "runs/mixture/checkpoints/global_step_3/data.pt", weights_only=False)
    assert saved["taken"] == Counter(sums=6, programs=3, essays=3)


def test_each_source_is_scored_by_its_own_reward_in_training_and_validation(followed):
    first, *_, last = followed[2]
    assert 0 < last["grpo/source/sums/reward"] == last["grpo/source/sums/accuracy"] < 1
    assert 0 < last["grpo/source/programs/reward"] <= last["grpo/source/programs/reward/has_code"]
    assert last["grpo/source/essays/reward"] > 0 and "grpo/source/essays/accuracy" not in last
    held_out = {key for key in first if key.startswith("val-core/")}
    assert {"val-core/sums/acc/mean@1", "val-core/programs/acc/mean@1"} <= held_out


def test_the_judges_failures_cost_only_their_rows_and_are_shown(followed):
    folder, printed, records = followed
    failed = sum(step["grpo/failed_rows"] + step["grpo/unscored_rows"] for step in records[1:])
    assert failed == sum(step["grpo/source/essays/failed_rows"] for step in records[1:]) > 0
    assert re.search(rf"FAILED: {failed:.0f} of \d+ samples \({failed:.0f} in essays\)", printed["train"])
    page = (folder / "mixture.html").read_text()
    assert all(title in page for title in ("Failed samples", "Source: sums", "Source: programs", "Source: essays"))


def test_the_evaluation_has_each_source_under_its_own_measure(followed):
    sources = json.loads((followed[0] / "evals/mixture/eval.json").read_text())["sources"]
    assert {name: scores["problems"] for name, scores in sources.items()} == {"sums": 2, "programs": 1, "essays": 1}
    assert (sources["sums"]["measure"], sources["essays"]["measure"]) == ("pass@1", "mean_reward")

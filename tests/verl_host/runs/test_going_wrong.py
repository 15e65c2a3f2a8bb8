"""An asynchronous run whose learning rate rises until the model collapses, and some of whose samples fail."""

import json
import re

import pytest
from support import troubled
from support.runs import CLI, environment, run, train

from grpo_plugins.hosts.verl.evaluation.subjects import find_subject
from grpo_plugins.hosts.verl.run.best import read_best

pytestmark = pytest.mark.slow
STEPS = 12
FLAGS = [
    "grpo.trainer=colocate_async",
    "actor_rollout_ref.actor.optim.lr=0.1",
    "actor_rollout_ref.actor.optim.lr_warmup_steps=6",
    f"trainer.total_training_steps={STEPS}",
    "trainer.test_freq=1",
    "trainer.save_freq=4",
    "trainer.max_actor_ckpt_to_keep=1",
    "data.train_batch_size=8",
    "data.val_max_samples=60",
    "+task=toy_math",
    "reward.custom_reward_function.path=pkg://support.troubled",
    "reward.custom_reward_function.name=reward",
    "store_samples=all",
    f"+reward.custom_reward_function.reward_kwargs.api_key=${{oc.env:{troubled.KEY_VARIABLE}}}",
]


@pytest.fixture(scope="module")
def collapsed(tmp_path_factory):
    variables = environment(**{troubled.KEY_VARIABLE: troubled.KEY})
    return train(tmp_path_factory.mktemp("collapse"), "grpo", *FLAGS, env=variables, healthy=False).ok()


def test_the_progress_the_summary_the_log_and_the_report_say_the_same(collapsed):
    progress, summary = collapsed.stdout.split("Finished step")
    [warning] = re.findall(r"^WARNING at step \d+: The held-out accuracy on toy_math fell .*", progress, re.MULTILINE)
    assert re.search(rf"^step {STEPS}/{STEPS} .* WARNING: .*held-out score fell", progress, re.MULTILINE)
    run([*CLI, "report", "out", "--out", "report.html"], collapsed.folder, healthy=False).ok()
    log, page = ((collapsed.folder / name).read_text() for name in ("out/verl.log", "report.html"))
    assert warning in summary and warning in log and warning in page
    assert "&lt;script&gt;" in page and "<script" not in page


def test_the_best_checkpoint_outlives_the_limit_and_is_named(collapsed):
    root, trained = collapsed.folder / "out/checkpoints", collapsed.accuracies()[1:]
    best = read_best(root)
    assert (best.step, best.score) == (trained.index(max(trained)) + 1, pytest.approx(max(trained)))
    assert best.score > trained[-1] + 0.2
    assert {path.parent.name for path in root.glob("*/actor")} == {f"global_step_{n}" for n in (best.step, STEPS)}
    assert find_subject(re.search(r"best checkpoint \(.*\): (.*)", collapsed.stdout)[1]).step == best.step


def test_no_file_of_the_run_holds_the_key(collapsed):
    files = [path for path in (collapsed.folder / "out").rglob("*") if path.is_file()]
    assert [path for path in files if troubled.KEY.encode() in path.read_bytes()] == []
    assert f"'api_key': '{'*' * len(troubled.KEY)}'" in (collapsed.folder / "out/verl.log").read_text()


def test_every_row_is_stored_with_its_cause_and_without_the_key(collapsed):
    printed = run([*CLI, "show", "out", "--json"], collapsed.folder, healthy=False).ok().stdout
    rows = [json.loads(line) for line in printed.splitlines()]
    for step, metrics in enumerate(collapsed.steps(), start=1):
        trained = [row for row in rows if (row["step"], row["status"]) == (step, "trained")]
        assert sum(row["reward"] for row in trained) / len(trained) == pytest.approx(metrics["grpo/reward"])
        assert {row["parts"]["reason"] for row in trained} == {troubled.MARKUP}
    assert len(rows) == STEPS * 8 * 8
    assert {row["why"] for row in rows} == {None, "ConnectionError: the judge refused the key [secret]"}
    assert all(row["response"] for row in rows if row["step"] == 1)

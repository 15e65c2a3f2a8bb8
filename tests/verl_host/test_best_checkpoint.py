"""Which checkpoints stay, as validations come in."""

import pytest
from support.settings import configured

from grpo_plugins.hosts.verl.run.best import read_best, validation_score
from grpo_plugins.hosts.verl.run.checkpoints import Checkpoints
from grpo_plugins.hosts.verl.run.state import TRACKER
from grpo_plugins.hosts.verl.settings import method_of


def launch(root, scores, flags=""):
    """Saves at every tenth step, and validates at each of `scores`. Returns the steps that have weights."""
    config = configured(f"+recipe=grpo trainer.default_local_dir={root} {flags}")
    checkpoints = Checkpoints(config, method_of(config))
    for step, score in scores.items():

        def save_as_verl(step=step):
            assert config.trainer.max_actor_ckpt_to_keep is None  # or verl would delete the best
            assert not checkpoints.saved_step or (checkpoints.folder(checkpoints.saved_step) / "actor").exists()
            (checkpoints.folder(step) / "actor").mkdir()
            (root / TRACKER).write_text(str(step))

        if (scheduled := step % 10 == 0) or checkpoints.is_best(score):
            checkpoints.save(step, save_as_verl, scheduled)
        if checkpoints.is_best(score):
            checkpoints.mark_best(step, score, unscheduled=not scheduled)
    return sorted(int(path.parent.name.rpartition("_")[2]) for path in root.glob("*/actor"))


@pytest.mark.parametrize(
    ("limit", "best", "kept"),
    [(1, 15, [15, 40]), (1, 20, [20, 40]), (1, 40, [40]), (2, 15, [15, 30, 40]), ("null", 25, [10, 20, 25, 30, 40])],
)
def test_the_best_stays_beside_those_that_the_limit_allows(tmp_path, limit, best, kept):
    scores = {step: 1 - abs(step - best) / 100 for step in range(5, 45, 5)}
    assert launch(tmp_path, scores, f"trainer.max_actor_ckpt_to_keep={limit}") == kept
    assert read_best(tmp_path).step == best


@pytest.mark.parametrize("best", [5, 10])
def test_a_resumed_run_keeps_the_best_until_it_is_beaten(tmp_path, best):
    limit = "trainer.max_actor_ckpt_to_keep=1"
    launch(tmp_path, {best: 0.6, 20: 0.1}, limit)
    assert launch(tmp_path, {25: 0.5, 30: 0.6}, limit) == [best, 20, 30]
    assert launch(tmp_path, {35: 0.7, 40: 0.1}, limit) == [20, 30, 35, 40]


def test_scores_under_another_validation_do_not_compete_with_it_or_delete_it(tmp_path):
    launch(tmp_path, {5: 0.9, 10: 0.1})
    assert launch(tmp_path, {15: 0.2}, "data.val_files=harder.parquet") == [5, 10, 15]
    assert read_best(tmp_path).step == 15


def test_the_score_is_the_mean_over_the_sources():
    scores = {"val-core/a/acc/mean@4": 0.2, "val-core/b/reward/mean@4": 0.6, "val-core/a/acc/best@4/mean": 1}
    assert validation_score(scores) == pytest.approx(0.4) and validation_score({}) is None

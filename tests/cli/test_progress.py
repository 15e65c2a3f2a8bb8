import json

from support.settings import configured

from grpo_plugins.cli.progress import Progress


def followed(folder, capsys, *steps):
    progress = Progress(folder / "metrics.jsonl")
    usual = {"grpo/last_step": 2, "grpo/rollouts": 96, "grpo/tokens_saved_share": 0, "timing_s/step": 1}
    records = [{"step": number, "data": usual | data} for number, data in enumerate(steps, start=1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    progress.refresh()
    config = configured(f"+recipe=grpo trainer.default_local_dir={folder}")
    return capsys.readouterr().out.splitlines(), progress.summary(config, 1)


def test_failed_samples_show_on_each_line_and_in_the_summary(tmp_path, capsys):
    failed = {"grpo/failed_rows": 30, "grpo/unscored_rows": 2, "grpo/source/code/failed_rows": 32}
    held_out = {"val-core/code/acc/mean@1": 0.5, "grpo/val/failed_rows": 3, "grpo/source/math/failed_rows": 0}
    (first, second, validation), summary = followed(tmp_path, capsys, failed, held_out)
    assert "FAILED 32 of 96 samples" in first and "FAILED" not in second and "3 samples FAILED" in validation
    assert "FAILED: 32 of 192 samples (32 in code)" in summary and "FAILED: 3 held-out samples" in summary


def test_a_run_without_failures_says_nothing_of_them(tmp_path, capsys):
    lines, summary = followed(tmp_path, capsys, {"grpo/failed_rows": 0, "grpo/val/failed_rows": 0})
    assert "FAILED" not in lines[0] + summary


def test_a_sign_is_told_once_and_marks_each_line_while_it_holds(tmp_path, capsys):
    lines, summary = followed(tmp_path, capsys, *({"grpo/correction_masked_share": share} for share in (0.9, 0.8, 0)))
    assert lines[0].startswith("WARNING at step 1: grpo.corrections gave weight 0 to 90%")
    assert ["WARNING: tokens masked" in line for line in lines[1:]] == [True, True, False]
    assert "WARNING at step 1 (last seen at step 2): grpo.corrections" in summary

"""The stored format, its bound, and `show`."""

import json
import sys

import pytest
from support.troubled import MARKUP

from grpo_plugins.cli import main
from grpo_plugins.inspection.samples import Group, Row, Turn, fitted, set_aside_after, stored_steps, write_step


def group(step=1, source="math", text="42", rows=2):
    row = Row(number=0, status="trained", turns=[Turn(by="model", text=text)], reward=1, advantage=0.5, tokens=3)
    return Group(step=step, source=source, kind="mixed", prompt="6 x 7?", rows=[row] * rows)


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    def call(*arguments, run=tmp_path):
        monkeypatch.setattr(sys, "argv", ["grpo-plugins", "show", str(run), *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return call


def test_a_line_of_version_1_reads_as_a_transcript(tmp_path, show):
    turns = [("model", "search(x)", -1), ("environment", "found\nit", None), ("model", "42", 1)]
    episode = {"number": 0, "status": "trained", "reward": 1, "advantage": 0.25, "tokens": 9, "truncated": True}
    episode["turns"] = [dict(zip(("by", "text", "advantage"), turn, strict=True)) for turn in turns]
    episode["parts"] = {"acc": 1.0, "reason": "Right."}
    rows = [{"number": 1, "status": "failed", "why": "TimeoutError: slow"}, episode]
    line = {"format_version": 1, "step": 7, "source": "qa", "kind": "failed", "prompt": "6 x 7?", "rows": rows}
    (tmp_path / "samples").mkdir()
    (tmp_path / "samples/step-000007.jsonl").write_text(json.dumps(line))
    assert show()[1].splitlines() == [
        "=== step 7, group 1, qa: has failed rows, 2 responses",
        *("  prompt:", "  | 6 x 7?", ""),
        *("--- response 1 FAILED", "  why: TimeoutError: slow", ""),
        "--- response 0: reward 1, advantage +0.25, 9 tokens, cut off",
        *("  model, advantage -1:", "  | search(x)", "  environment:", "  | found", "  | it"),
        *("  model, advantage +1:", "  | 42", "  acc: 1", "  reason: Right.", ""),
    ]
    failed = json.loads(show("--json")[1].splitlines()[0])
    assert [failed[key] for key in ("step", "prompt", "response", "reward", "advantage")] == [
        7,
        "6 x 7?",
        "",
        None,
        None,
    ]


def test_steps_and_sources_are_chosen(tmp_path, show):
    for step, sources in {1: ["math", "code"], 2: ["math", "code"], 10: ["math"]}.items():
        write_step(tmp_path, step, [group(step, source, rows=1) for source in sources])

    def found(*arguments):
        return [(row["step"], row["source"]) for row in map(json.loads, show("--json", *arguments)[1].splitlines())]

    assert found("--source", "math") == [(1, "math"), (2, "math"), (10, "math")]
    assert found("--step", "2") == [(2, "math"), (2, "code")]
    assert show()[1].startswith("=== step 10,") and show("--source", "code")[1].startswith("=== step 2, group 2")
    assert show("--step", "3") == (2, f"error: {tmp_path} has no samples of step 3. Its steps are 1 to 10.\n")
    assert "Did you mean code?" in show("--source", "coed")[1]
    set_aside_after(tmp_path, 1)
    assert list(stored_steps(tmp_path)) == [1] and len(list(tmp_path.glob("samples/superseded-*/*"))) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 2}', "Upgrade"), ("{", "Line 1 of"), ('{"step": 1}', "source: Field required")],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, show, content, message):
    assert "has no stored samples" in show()[1]
    write_step(tmp_path / "arm/seed-1", 1, [])
    stored_steps(tmp_path / "arm/seed-1")[1].write_text(content)
    assert f"Name one, such as {tmp_path}/arm/seed-1" in show()[1]
    status, output = show(run=tmp_path / "arm/seed-1")
    assert status == 2 and message in output


def test_text_cannot_act_on_the_terminal_or_pass_for_a_heading(tmp_path, show):
    text = f"{MARKUP}\r\x9b\u202e\n--- response 9: reward 1"
    stored = group(source=text, text=text, rows=1)
    stored.rows[0].parts, stored.rows[0].why, stored.prompt = {text: text}, text, text
    write_step(tmp_path, 1, [stored])
    printed = show()[1]
    assert all(line.isprintable() for line in printed.split("\n")) and printed.count("\n--- ") == 1
    assert "\\x1b[2J[bold red]Fine[/]" in printed
    assert (line := show("--json")[1].strip()).isprintable() and json.loads(line)["response"] == text


@pytest.mark.parametrize(
    ("rows", "length", "groups_left"), [(8, 100, 6), (16, 50_000, 6), (256, 999, 2), (800, 999, 1)]
)
def test_a_step_fits_its_bound_and_keeps_each_answers_end(rows, length, groups_left):
    kept = fitted([group(text="a" * length + " so 42", rows=rows)] * 6, 256 << 10)
    assert sum(len(each.as_line()) for each in kept) <= 256 << 10 and len(kept) == groups_left
    assert all(len(each.rows) + each.rows_left_out == rows for each in kept)
    assert kept[0].rows[0].turns[0].text.endswith("a so 42")

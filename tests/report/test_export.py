"""Baselines, evaluations, and what the command exports."""

import csv
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from support.evaluations import write_evaluation

HOSTILE = "=1+1;@x|*a* _b_ `c` [d](e) <i>&amp; $f$ \\g{h} 5% #~^ --\nhttp://x www.x"


@pytest.mark.parametrize("baseline", ["grpo", "sweep/grpo"])
def test_the_difference_from_a_baseline(sweep, table, baseline):
    rows = table(sweep, "--baseline", baseline)
    names = ["Reward", "Reward std", "Reward difference", "Reward difference low", "Reward difference high"]
    assert [float(rows["dapo"][name]) for name in names] == pytest.approx([0.4, 0.2, 0.2, -0.0484, 0.4484], abs=1e-4)
    assert rows["grpo"]["Reward difference"] == ""


def test_a_longer_arm_is_compared_at_the_baselines_step(write_run, table):
    write_run("short", [{"grpo/reward": 0.1}], recipe="a", config={"n": 1})
    write_run("long", [{"grpo/reward": 0.3}, {"grpo/reward": 0.9}], recipe="b")
    row = table(".", "--baseline", "a")["b"]
    assert (row["Reward"], row["Reward difference"]) == ("0.9", "0.2")
    assert row["Notes"] == "Reward: too few seeds, both at step 1."


def test_the_page_and_the_text_tables_show_the_same_interval(sweep, command):
    status, out, err = command(sweep, "--baseline", "grpo", "--table", "markdown", "--out", "p.html")
    assert (status, "Wrote p.html" in err) == (0, True)
    assert f"--table markdown\n{out}```" in (Path(__file__).parents[2] / "docs/report.md").read_text()
    assert "+0.200<small>[-0.048, +0.448]</small>" in Path("p.html").read_text()
    latex = command(sweep, "--baseline", "grpo", "--table", "latex")[1]
    assert "minus grpo & +0.200 \\\\[-3pt]\n & {\\scriptsize {[}$-$0.048, +0.448]} \\\\[2pt]" in latex


def test_a_sweep_over_what_pooling_ignores_keeps_its_arms(write_run, table):
    for steps in (10, 20):
        for seed in (1, 2):
            write_run(f"steps-{steps}/seed-{seed}", typed={"seed": seed, "trainer.total_training_steps": steps})
    assert {name: row["Seeds"] for name, row in table(".").items()} == {"steps-10": "2", "steps-20": "2"}


def test_any_metric_can_be_chosen(sweep, table):
    assert table(sweep, "--metric", "mine", "--charts", "charts")["grpo"]["mine"] == "2"
    points = Path("charts/chosen-metrics-mine.csv").read_text().splitlines()
    assert points[:3] == ["arm,steps,mean,lowest,highest", "dapo,1,0,0,0", "dapo,2,2,1,3"]


def test_evaluations_join_their_runs_arms(sweep, table):
    for seed in (1, 2, 3):
        write_evaluation(f"evals/g{seed}", f"sweep/grpo/seed-{seed}", 0.1 * seed)
        write_evaluation(f"evals/d{seed}", f"sweep/dapo/seed-{seed}", 0.2 * seed)
        write_evaluation(f"evals/early{seed}", f"sweep/dapo/seed-{seed}", 0, step=1)
    write_evaluation("evals/model", None, 0.05, step=None)
    rows = table("evals", "--baseline", "grpo", "--out", "p.html", "--charts", "charts")
    assert rows == table(sweep, "evals", "--baseline", "grpo")
    assert {name: row["pass@2 (eval aime)"] for name, row in rows.items()} == {
        "dapo": "0.6",
        "grpo": "0.3",
        "base": "0.075",
    }
    assert float(rows["dapo"]["pass@1 (eval aime) difference high"]) == pytest.approx(0.4484, abs=1e-4)
    assert "avg@2 (eval aime)" not in rows["dapo"]
    assert "0.050<small>[0.010, 0.900]</small>" in Path("p.html").read_text()
    assert "base,2,0.075,0.075,0.075" in Path("charts/evaluation-by-k-pass-k-on-aime.csv").read_text()
    assert "dapo,1,0,0,0" in Path("charts/evaluation-by-k-pass-1-on-aime.csv").read_text()


def test_evaluations_alone_make_a_page(command):
    write_evaluation("a", None, 0.1, step=None)
    write_evaluation("b", None, 0.2, step=None, source="math")
    assert command("a", "b", "--out", "p.html") == (0, "base: 1 run\nWrote p.html\n", "")
    assert "pass@k on math" in Path("p.html").read_text()


def test_an_evaluation_finds_its_run_after_both_were_copied(sweep, command, table):
    write_evaluation("e", "cluster/dapo/seed-2", 0.5)
    assert table(sweep, "e")["dapo"]["pass@1 (eval aime)"] == "0.5"
    assert "so it is counted for sweep/dapo/seed-2" in command(sweep, "e", "--table", "csv")[2]


def test_names_stay_text_in_each_format(write_run, command):
    write_run("a", [{"grpo/reward": -1, f"grpo/../{HOSTILE}\x01": 1, f"val-core/{HOSTILE}/acc/mean@1": 0.5}])
    arguments, name = [f"{HOSTILE}=a", "--table"], HOSTILE.replace("\n", " ")

    head, row = csv.reader(io.StringIO(command(*arguments, "csv", "--charts", "out")[1]))
    assert (row[0], row[head.index("Reward")]) == ("'" + name.replace(";@", ";'@"), "-1")

    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    cells = [token.children for token in parser.parse(command(*arguments, "markdown")[1]) if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert [cell[0].content for cell in cells[:3]] == ["Arm", f"{name} (pass@1)", name]

    label = command(*arguments, "latex")[1].splitlines()[5].split(" & ")[0]
    assert not re.search(r"[\\#$%&_^~<>|]|--", re.sub(r"\\text[a-z]+\{\}|\\[#$%&_{}]", "", label))

    assert {path.parent.name for path in Path().rglob("*.svg")} == {"out"}
    for chart in Path("out").glob("*.svg"):
        assert HOSTILE in ElementTree.parse(chart).getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep", "Say what to write"),
        ("sweep --table csv --baseline ppo", "The labels are 'dapo', 'grpo'"),
        ("sweep --table csv --baseline sweep", "not one arm's label or folder"),
        ("sweep --table csv --metric mien", "Did you mean mine"),
        ("sweep --table csv --columns rewrd", "Did you mean reward"),
        ("sweep --table csv --columns average", "needs two benchmarks"),
        ("sweep --out p.html --columns reward", "no effect without --table"),
        ("sweep --charts sweep", "is not empty"),
        ("newer --table csv", "has format version 2. Upgrade"),
        ("broken --table csv", "is not a result of `grpo-plugins eval` (sources"),
        ("one two --table csv", "evaluate the same model on aime"),
    ],
)
def test_bad_input_gets_a_message(sweep, command, arguments, message):
    for name, changes in {"newer": {"format_version": 2}, "broken": {"sources": 3}, "one": {}, "two": {}}.items():
        write_evaluation(name, None, 0.1, **changes)
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err

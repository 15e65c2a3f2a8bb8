"""The page's warnings and samples."""

from pathlib import Path

from bs4 import BeautifulSoup
from support.troubled import MARKUP

from grpo_plugins.inspection.samples import Group, Row, Turn, write_step


def test_a_run_that_went_wrong_is_named_and_its_samples_stay_text(write_run, report):
    row = Row(number=0, status="failed", why=MARKUP, turns=[Turn(by="model", text=MARKUP)], parts={MARKUP: MARKUP})
    for seed, last in {1: 0.5, 2: 0.5, 3: 0.0}.items():
        steps = [{"val-core/math/acc/mean@1": score} for score in (0.5, 0.5, last, last)]
        folder = write_run(f"runs/seed-{seed}", steps, typed={"seed": seed})
        for step in range(1, 5):
            write_step(folder, step, [Group(step=step, source=MARKUP, kind="failed", prompt=MARKUP, rows=[row])])
    (folder / "samples/step-000004.jsonl").write_text("damaged")

    status, printed = report("runs")
    page = BeautifulSoup(Path("page.html").read_text(), "html.parser")
    [warning] = (each.text for each in page.select(".warning"))
    assert status == 0 and "seed-3" in warning and "WARNING at step 3" in warning and "WARNING at step 3" in printed
    shown = [(each.text.split("seed-")[1][0], each.text[-1]) for each in page.select("#samples summary")]
    assert shown == [("1", "1"), ("1", "4"), ("3", "1"), ("3", "3"), ("3", "4")]
    assert not page.select("script") and "is not a stored group" in page.text
    assert page.select("#samples details")[0].text.count(MARKUP.replace("\x1b", "\\x1b")) == 6

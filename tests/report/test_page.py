"""The command, and what its page says."""

import os
import re
import subprocess
import sys
from html import unescape
from html.parser import HTMLParser
from pathlib import Path

import pytest


def step(reward, **more):
    metrics = {"grpo/reward": reward, "critic/score/mean": reward, "grpo/rollouts": 100, "grpo/tied_share": 0.25}
    metrics |= {"grpo/sampled_entropy": 0.3, "actor/entropy": 0.9, "grpo/gradient_mass/40-60": 1}
    metrics |= {f"grpo/clip_q{number}": 0 for number in range(1, 5)}
    return metrics | {"timing_s/step": 4, "timing_s/gen": 3} | more


def validation(accuracy, source="math", ks=(1, 2, 4)):
    scores = {f"grpo/val/{source}/pass@{k}": 1 - (1 - accuracy) / k for k in ks}
    return scores | {f"val-core/{source}/acc/mean@{ks[-1]}": accuracy, "timing_s/testing": 2}


@pytest.fixture
def page(report):
    def call(*arguments):
        status, output = report(*arguments)
        assert status == 0, output
        return Path("page.html").read_text()

    return call


def text(html):
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def table(html, name):
    rows = re.findall(r"<tr>(.*?)</tr>", html.partition(f'id="{name}"')[2].partition("</section>")[0])
    head, *body = ([text(cell) for cell in re.findall(r"<t[hd].*?</t[hd]>", row)] for row in rows)
    return {row[0]: dict(zip(head[1:], row[1:], strict=True)) for row in body}


def charts(html):
    """The groups in each chart."""
    figures = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", html, re.DOTALL)
    return {text(title): list(map(text, re.findall(r"<title>(.*?)</title>", body))) for title, body in figures}


def test_the_tables_compare_seeds_where_all_have_data(write_run, page):
    write_run("a", [step(0), step(0, **validation(0.2)), step(0.4), step(1, **validation(1))], recipe="grpo")
    write_run("b", [step(0), step(0, **validation(0.6)), step(0.6)], recipe="grpo")
    html = page(".")
    assert table(html, "summary")["grpo"] == {
        "Seeds": "2",
        "Step": "3 longest 4",
        "Rollouts": "300",
        "Held-out accuracy math": "0.400 0.200 to 0.600 at step 2",
        "pass@4 math": "0.850 0.800 to 0.900 at step 2",
        "Reward": "0.500 0.400 to 0.600",
        "Sampled entropy": "0.300",
        "Tied share": "0.250",
        "Seconds a step": "4.000",
    }
    assert table(html, "time")["grpo"] == {
        "Generation": "3.00 s 62%",
        "Other": "1.00 s 21%",
        "Validation": "0.83 s 17%",
    }
    paired = [f"{title}{by}" for title in ("Held-out accuracy", "pass@4", "Reward") for by in ("", ", by rollouts")]
    others = ["Last pass@k, by k", "Sampled entropy", "Tied share", "40-60% solved", "Q4: A < 0, ratio > 1"]
    assert {*paired, *others} <= charts(html).keys()


def test_a_stock_log_is_drawn_only_where_it_measures_the_same_thing(write_run, write_log, page):
    write_run("ours", [step(0.5, **validation(0.5))], recipe="grpo")
    stock = {"critic/score/mean": 0.1, "actor/entropy": 1, "actor/pg_clipfrac": 0.1}
    stock |= {"val-core/math/acc/mean@4": 0.3, "val-core/math/acc/best@4/mean": 0.8}
    html = page("ours", write_log("stock.jsonl", [stock]))
    drawn = charts(html)
    assert drawn["Reward"] == drawn["Held-out accuracy"] == ["grpo", "stock"]
    assert drawn["Reward, by rollouts"] == drawn["pass@4"] == drawn["Sampled entropy"] == ["grpo"]
    assert drawn["verl's entropy"] == drawn["verl's actor/pg_clipfrac"] == ["stock"]
    for note in ("how many were sampled: stock.", "pass@4 is not in the log of: stock.", "drawn apart"):
        assert note in text(html)


def test_length_gradient_kl_and_what_plugins_report_are_drawn(write_run, write_log, page):
    shared = {"response_length/mean": 900, "actor/grad_norm": 0.4}
    ours = [shared | {"grpo/kl": 0.1, "grpo/mine/penalty": n, "grpo/failed_rows": 0} for n in (1, 2)]
    write_run("ours", ours, recipe="grpo")
    html = page("ours", write_log("stock.jsonl", [shared | {"actor/kl_loss": 0.2, "actor/grpo/mine/penalty": 1}]))
    drawn = charts(html)
    assert drawn["Response length"] == drawn["Gradient norm"] == drawn["grpo/mine/penalty"] == ["grpo", "stock"]
    assert (drawn["KL to the reference"], drawn["verl's KL loss"]) == (["grpo"], ["stock"])
    assert "The same at every step: grpo/failed_rows = 0." in text(html)


def test_pass_at_k_is_compared_at_a_k_that_the_runs_share(write_run, page):
    for name, ks in (("a", (1, 2, 4, 6)), ("b", (1, 2, 4, 8)), ("c", (1,))):
        write_run(name, [step(0.5, **validation(0.5, ks=ks))], config={"n": name}, recipe=name)
    assert charts(page("."))["pass@4"] == ["a", "b"]


def test_greedy_and_sampled_validation_are_pointed_out(write_run, page):
    for temperature in (0, 1):
        config = {"actor_rollout_ref.rollout.val_kwargs.temperature": temperature}
        write_run(str(temperature), [step(0.5, **validation(0.5))], config=config)
    assert "not validated alike. They differ in val_kwargs.temperature." in text(page("."))


def test_dynamic_sampling_and_runs_with_nothing_logged_are_pointed_out(write_run, page):
    write_run("a", [step(0.5, **{"grpo/filtered_share": 0.5})], recipe="dapo")
    write_run("b", [])
    (write_run("c") / "metrics.jsonl").unlink()
    said = text(page("."))
    for note in ("dynamic sampling kept: dapo.", "Left out b,", "Left out c,"):
        assert note in said


def test_names_stay_text_and_nothing_is_fetched(write_run, page):
    name = """<img src=x>"'&amp;{{7*7}}</style></title><script>"""
    steps = [step(0.5, **validation(0.5, source=name))]
    write_run("runs/<img src=y>", steps, typed={name: name}, recipe=name, task=name)
    write_run("moved", steps, recipe="grpo", task="math").rename(os.fsdecode(b"runs/\xff"))
    write_run("named", [step(0.5)])

    class Markup(HTMLParser):
        def handle_starttag(self, tag, attributes):
            assert tag not in ("img", "script", "link")
            assert all(value.startswith("#") for key, value in attributes if key in ("src", "href"))

    html = page("runs", f"{name}=named")
    Markup().feed(html)
    assert name in table(html, "summary")
    assert f"Held out: {name}" in text(html)
    assert "runs/<img src=y>" in text(html)
    assert "url(" not in html


def test_the_page_does_not_grow_with_the_steps(write_log, page):
    write_log("a.jsonl", [{"critic/score/mean": number % 7 / 7} for number in range(5000)])
    assert len(page("a.jsonl")) < 15_000


def test_a_page_is_replaced_only_with_force(write_run, report):
    write_run("a")
    Path("page.html").write_text("mine")
    status, output = report("a")
    assert (status, "--force" in output, Path("page.html").read_text()) == (2, True, "mine")
    assert report("a", "--force")[0] == 0
    assert "Run comparison" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "out", "message"),
    [
        ("missing", "p.html", "no file or folder missing"),
        ("name=", "p.html", "no file or folder name="),
        ("a/hydra", "p.html", "holds no run"),
        ("x=a y=a", "p.html", "two arms, x and y"),
        ("empty", "p.html", "has been logged in empty"),
        ("broken", "p.html", "Cannot read broken/config.yaml"),
        ("a --force", "a/metrics.jsonl", "must end in .html"),
        ("a", "a/run.json/p.html", "Cannot write"),
    ],
)
def test_bad_input_exits_2_with_the_cause(write_run, report, arguments, out, message):
    write_run("a", recipe="grpo")
    write_run("empty", [])
    (write_run("broken") / "config.yaml").write_text("a: [")
    status, output = report(*arguments.split(), out=out)
    assert status == 2
    assert message in output
    assert not Path("p.html").exists()


def test_it_imports_neither_torch_nor_verl(write_run):
    command = [sys.executable, "-X", "importtime", "-m", "grpo_plugins", "report", write_run("a"), "--out", "p.html"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stderr.split()
    assert {"jinja2", "torch", "verl"} & set(imports) == {"jinja2"}


def test_each_source_has_its_curves_and_failures_are_counted(write_run, page):
    sources = {f"grpo/source/{name}": 0.5 for name in ("a/b/reward", "a/b/length", "<c>/reward", "<c>/reward/style")}
    write_run("ours", [step(0.5, **sources, **{"grpo/failed_rows": 30, "grpo/unscored_rows": n}) for n in (0, 3)])
    html = page("ours")
    assert {"Length", "reward/style", "Failed samples"} <= charts(html).keys()
    assert "Source: a/b" in text(html) and "Source: &lt;c&gt;" in html and "63.0" not in html and "63" in text(html)

"""The manual's examples run, and its tables agree with the registry."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from support import tutorial

import grpo_plugins
from grpo_plugins import Candidates, Draw, Groups, Method, PluginError, Pool, Prompt, Tokens
from grpo_plugins.api.groups import Batch
from grpo_plugins.api.traits import TRAITS
from grpo_plugins.core.config import MethodConfig
from grpo_plugins.core.recipe_files import find_recipe, load_recipe, members, summary
from grpo_plugins.core.registry import BUILT_IN, HOOKS, installed
from grpo_plugins.scaffold import MANUAL_PAGES
from grpo_plugins.testing import SUITES, check_plugin
from grpo_plugins.testing.suite import Suite

ROOT = Path(__file__).parents[2]
PLUGINS, RECIPES = (ROOT / "docs/plugins.md").read_text(), (ROOT / "docs/recipes.md").read_text()
PAGES = {kind: (ROOT / "docs" / f"{MANUAL_PAGES[kind]}.md").read_text() for kind in HOOKS}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def defined_by(*sources):
    names = {}
    for code in sources:
        exec(code, names)
    return names


def table_under(heading, page):
    return re.search(r"(^\|.*\n)+", page.split(f"## {heading}\n")[1], re.MULTILINE)[0].splitlines()[2:]


def missing(names, page):
    return [name for name in names if not re.search(rf"`{name}[`(]", page)]


def test_the_python_examples_run():
    names = defined_by(*blocks(PLUGINS, "python"), *blocks(PAGES["sampler"], "python"))
    assert names["grpo_estimators"]() == [names["mean_scaled"]]
    assert names["log_probs"].grad.sign()[:, 0].tolist() == [-1, 1, 0]
    assert "no_starvation" in check_plugin("sampler", names["probe_first"])


def test_the_estimator_for_turns_passes_the_checks():
    assert "padding" in check_plugin("estimator", defined_by(*blocks(PAGES["estimator"], "python"))["turn_gap"])


def test_the_recipe_examples_load(tmp_path):
    for page, eps1 in ((RECIPES, 0.28), (PLUGINS, 0.2)):
        (tmp_path / "mine.yaml").write_text(blocks(page, "yaml")[0])
        assert Method.from_recipe(tmp_path / "mine.yaml").parts.loss.options["eps1"] == eps1


def test_the_tutorial_quotes_the_kits_real_report():
    source = next(text for path, text in tutorial.FILES.items() if path.endswith("__init__.py"))
    assert check_plugin("estimator", defined_by(source)["median_gap"])
    with pytest.raises(PluginError) as report:
        check_plugin("estimator", defined_by(source.replace("torch.where(groups.tied, 0.0, ", "("))["median_gap"])
    assert str(report.value).splitlines()[1] == "- " + blocks(tutorial.PAGE, "text")[0].strip()


@pytest.mark.parametrize("kind", HOOKS)
def test_each_page_lists_its_built_ins_with_their_defaults(kind):
    def written(options):
        too_long = ("rubric", "before", "after")  # for a table
        given = {name: f.default for name, f in options.model_fields.items() if not f.is_required()}
        values = json.loads(json.dumps({name: value for name, value in given.items() if name not in too_long}))
        return [f"{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in values.items()]

    built_in = {plugin.name: written(plugin.options) for plugin in installed().all(kind) if plugin.owner == BUILT_IN}
    table = table_under(f"Built-in {HOOKS[kind].removeprefix('grpo_')}", PAGES[kind])
    assert {row.split("`")[1]: re.findall(r"`(\w+=.*?)`", row) for row in table} == built_in
    assert f"`{HOOKS[kind]}` | {', '.join(f'`{name}`' for name in built_in)} |" in PLUGINS


def test_every_trait_and_check_is_on_its_kinds_page():
    assert missing(Suite.CHECKS, PLUGINS) == []
    for kind, traits in TRAITS.items():
        names = {field.name for field in fields(traits)} | set(SUITES[traits].CHECKS) - set(Suite.CHECKS)
        assert missing(names, PAGES[kind.split()[0]]) == []


def test_all_that_a_plugin_is_given_is_documented():
    one = torch.ones(1, 1)
    records = {
        "estimator": [Groups(Batch(one[0], one[0].bool()), one[0], torch.zeros(1, 1, dtype=torch.long))],
        "loss": [Tokens(one, one, one, one)],
        "sampler": [Prompt([], 1), Draw(), Pool(1, one), Candidates(1, one, one, one[0])],
    }
    for kind, given in records.items():
        names = {name for record in given for name in dir(record) if not name.startswith("_")} - {
            "reports",
            "zero_on_dead_rows",
        }
        assert missing(names, PAGES[kind]) == []
    assert missing(grpo_plugins.__all__, PLUGINS) == []


def test_every_recipe_name_is_documented():
    assert missing([*MethodConfig.model_fields, *members("task"), *members("machine")], RECIPES) == []


def test_the_table_of_recipes_agrees_with_their_files():
    table = table_under("Which recipe", RECIPES)
    rows = {row.split("`")[1]: [cell.strip() for cell in row.split("|")[1:]] for row in table}
    assert sorted(rows) == members("recipe")
    for name, cells in rows.items():
        method, content = Method.from_recipe(name), load_recipe(name)
        plugins = {part.name for part in method.parts.all()} - {"zscore", "ppo"}
        assert plugins == set(re.findall(r"`(\w+)`", cells[1])) & installed().names() - {"zscore", "ppo"}, name
        assert cells[2] == f"{content.actor_rollout_ref.rollout.n} x {method.config.updates_per_rollout}", name
        needs = {"a reference model": method.declares("reference"), "the sampler's log-probs": method.reads_sampler}
        assert {need: need in cells[3] for need in needs} == needs, name
        assert re.findall(r"\d{4}\.\d{5}", cells[5]) == re.findall(r"\d{4}\.\d{5}", summary(find_recipe(name))), name


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")], ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file

"""The manual's examples run, and its tables name everything that exists."""

import re
from dataclasses import fields
from pathlib import Path

from grpo_plugins import Method
from grpo_plugins.config import MethodConfig
from grpo_plugins.hooks import Traits
from grpo_plugins.recipe_files import members
from grpo_plugins.registry import BUILT_IN, installed

DOCS = Path(__file__).parents[2] / "docs"
PLUGINS, RECIPES = (DOCS / "plugins.md").read_text(), (DOCS / "recipes.md").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_python_examples_run():
    names = {}
    for code in blocks(PLUGINS, "python"):
        exec(code, names)
    assert names["grpo_estimators"]() == [names["mean_scaled"]]
    assert names["log_probs"].grad.sign()[:, 0].tolist() == [-1, 1, 0]


def test_the_recipe_example_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(blocks(RECIPES, "yaml")[0])
    assert Method.from_recipe(tmp_path / "mine.yaml").parts.loss.options["eps1"] == 0.28


def test_every_name_is_documented():
    built_in = [plugin for plugin in installed().all() if plugin.owner == BUILT_IN]
    names = {name for plugin in built_in for name in (plugin.name, *plugin.options.model_fields)}
    assert [name for name in names | {field.name for field in fields(Traits)} if f"`{name}`" not in PLUGINS] == []
    names = [*MethodConfig.model_fields, *members("recipe"), *members("task"), *members("machine")]
    assert [name for name in names if f"`{name}`" not in RECIPES] == []

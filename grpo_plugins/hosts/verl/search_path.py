"""Lets Hydra find the recipes, and the config that switches on our callback."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from grpo_plugins.core import recipe_files


class RecipeSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.prepend("grpo-plugins-check", f"file://{Path(__file__).parent / 'conf'}")
        for folder in recipe_files.folders():
            search_path.append("grpo-plugins", f"file://{folder}")


def register() -> None:
    Plugins.instance().register(RecipeSearchPath)

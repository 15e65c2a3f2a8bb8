"""The tests run on copies of the installed OpenRLHF, one patched and one as released."""

import shutil
from pathlib import Path

import pytest

from support import openrlhf_rig as rig  # isort: skip  # first, since it sets the environment for the libraries
import datasets
from support import host_case

from grpo_plugins.cli import main
from grpo_plugins.hosts.openrlhf import flags, patching

INSTALLED = patching.installed_package()


def copy_of_openrlhf(folder, patched):
    shutil.copytree(INSTALLED, folder / "openrlhf", ignore=shutil.ignore_patterns("__pycache__"))
    patching.set_patched(folder / "openrlhf", patched)
    return folder


@pytest.fixture(scope="session", autouse=True)
def patched(tmp_path_factory):
    datasets.config.HF_DATASETS_CACHE = Path(tmp_path_factory.mktemp("datasets"))
    rig.replace_gpu_and_ray()
    rig.use_package(folder := copy_of_openrlhf(tmp_path_factory.mktemp("patched"), True))
    return folder


@pytest.fixture
def released(tmp_path):
    return copy_of_openrlhf(tmp_path / "released", False)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    host_case.model().save_pretrained(folder)
    host_case.tokenizer().save_pretrained(folder)
    return ["--actor.model_name_or_path", folder, "--actor.num_gpus_per_node", 1, "--vllm.num_engines", 1]


@pytest.fixture
def line(model, tmp_path):
    """A whole command line for a recipe or a YAML text, on the given rows or on the rows of its case."""

    def build(recipe, rows=None, sizes=None):
        case_name = recipe if "\n" not in recipe else str(tmp_path / "mine.yaml")
        if recipe in host_case.CHANGES:
            recipe = f"defaults: [{recipe}, _self_]\ngrpo: {host_case.CHANGES[recipe]}\n"
        if "\n" in recipe:
            (tmp_path / "mine.yaml").write_text(recipe)
            recipe = str(tmp_path / "mine.yaml")
        data = rig.write_data(tmp_path, rig.case_data(host_case.case(case_name)) if rows is None else rows)
        return [*flags.launch_flags(recipe, sizes=rig.SIZES | (sizes or {})), *model, *data]

    return build


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `grpo-plugins` in this process. Returns its exit status and what it printed."""

    def run(*words):
        monkeypatch.setattr("sys.argv", ["grpo-plugins", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run

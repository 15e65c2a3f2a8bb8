"""`grpo-plugins new`."""

import subprocess
import sys
import tomllib

import pytest
from support.plugins import add_entry_point
from support.runs import environment
from typer.testing import CliRunner

from grpo_plugins import GrpoError
from grpo_plugins.cli import app
from grpo_plugins.core.registry import HOOKS
from grpo_plugins.scaffold import VERL_NAMES, write_package


def test_each_kinds_package_passes_its_own_tests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind in HOOKS:
        assert f"grpo-plugins train my_{kind}" in CliRunner().invoke(app, ["new", kind, f"my_{kind}"]).output
        project = tomllib.loads((tmp_path / f"my_{kind}/pyproject.toml").read_text())["project"]
        add_entry_point(tmp_path, project["name"], *project["entry-points"]["grpo_plugins"].values())
    env = environment(tmp_path, *tmp_path.glob("*/src"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], env=env, capture_output=True, text=True, timeout=300)
    assert "14 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("estimators", "mine", "Did you mean estimator"),
        ("loss", "My-Loss", "as in my_loss"),
        ("loss", "../outside", "as in outside"),
        ("loss", "mine\n", "as in mine"),
        ("loss", "", "as in my_loss"),
        ("loss", "x" * 300, "up to 40"),
        ("loss", "lambda", "already means something"),
        ("loss", "off", "already means something"),
        ("sampler", "len", "already means something"),
        ("shaper", "hookimpl", "already means something"),
        ("shaper", "zscore", "taken by grpo-plugins's estimator"),
        ("loss", "dapo", "taken by grpo-plugins's recipe"),
        ("loss", "kl_cov", "taken by verl's loss"),
        ("loss", "plugins", "taken by the installed module grpo_plugins"),
    ],
)
def test_a_name_that_would_not_work_is_refused(tmp_path, kind, name, message):
    with pytest.raises(GrpoError, match=message):
        write_package(kind, name, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    (readme := write_package("loss", "mine", tmp_path) / "README.md").write_text("edited")
    with pytest.raises(GrpoError, match="already exists"):
        write_package("shaper", "mine", tmp_path)
    assert readme.read_text() == "edited"
    with pytest.raises(GrpoError, match="Cannot create"):
        write_package("loss", "mine", readme)


def test_our_copy_of_verls_names_is_right():
    from grpo_plugins.hosts.verl.settings import verl_names

    assert verl_names() == VERL_NAMES

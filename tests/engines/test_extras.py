"""The GPU extras resolve from PyPI, to verl's pins. Nothing is installed."""

import os
import re
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


def resolved(extra, python, *more):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "-", f"--python-version={python}"]
    command += [f"--extra={name}" for name in (extra, "math", "data")]
    command += ["--no-python-downloads", "--no-annotate", "--no-header", "--quiet"]
    variables = os.environ | {"UV_SYSTEM_CERTS": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=variables, input="\n".join(more), capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return dict(line.split("==") for line in done.stdout.splitlines())


@pytest.mark.parametrize(("extra", "python"), [("vllm", "3.11"), ("vllm", "3.12"), ("megatron", "3.12")])
def test_the_extra_resolves_to_verls_pins(extra, python):
    found = resolved(extra, python)
    pins = [Requirement(line) for line in requires("verl")]
    pins = [pin for pin in pins if pin.marker and any(pin.marker.evaluate({"extra": e}) for e in ("vllm", extra))]
    assert all(found[pin.name] in pin.specifier for pin in pins if pin.name in found)
    # So the other tests here run the releases that users get.
    for name in ("vllm", *["megatron-core"] * (extra == "megatron")):
        assert found[name] == version(name)
    assert "cupy-cuda13x" in found  # separate_async sends the weights with it
    assert "apex" not in found  # on PyPI, an unrelated project


def test_the_manuals_megatron_commands_fit_the_extra_and_name_the_bridge_that_is_tested():
    manual = (ROOT / "docs/clusters.md").read_text()
    assert f"pip install --no-deps megatron-bridge=={version('megatron-bridge')}" in manual
    # Its `pytorch` part is source code, whose requirements are known only by building it against CUDA.
    engine = re.search(r'"(transformer-engine\[.*)"', manual)[1].replace(",pytorch", "")
    assert "transformer-engine-cu13" in resolved("megatron", "3.12", engine)


def test_the_manuals_other_commands_resolve_and_name_verls_pins():
    manual = (ROOT / "docs/clusters.md").read_text()
    pins = {pin.name: pin.specifier for pin in map(Requirement, requires("verl")) if "==" in str(pin.specifier)}
    named = dict(re.findall(r"([a-z][\w-]+)(?:\[\S+\])?==([\d.]+\d)", manual))
    assert named.keys() >= {"flash-attn", "transformer-engine", "sglang"}
    assert all(release in pins[name] for name, release in named.items())
    assert "sglang" in resolved("verl", "3.12", f"sglang=={named['sglang']}", "verl[cupy-cu130]")

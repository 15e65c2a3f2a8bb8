"""Applies, verifies and reverts the diff that gives OpenRLHF its algorithm hooks."""

import hashlib
import shutil
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import whatthepatch

from grpo_plugins.core.recipe_files import ROOT
from grpo_plugins.errors import GrpoError
from grpo_plugins.files import written_whole

VERSION = "0.11.2"
DIFF = ROOT.parent / "patches" / f"openrlhf-{VERSION}.diff"


def installed_package() -> Path:
    """The folder that `import openrlhf` would load."""
    spec, install = find_spec("openrlhf"), f"pip install 'openrlhf[vllm]=={VERSION}'"
    version = next((found.version for found in metadata.distributions(name="openrlhf")), None)
    if spec is None or spec.origin is None or version is None:
        raise GrpoError(f"OpenRLHF is not installed in this environment. Run: {install}")
    if version != VERSION:
        raise GrpoError(f"The patch is for OpenRLHF {VERSION}, but {version} is installed. Run: {install}")
    return Path(spec.origin).parent


def diffs() -> dict[str, Any]:
    """Return the patch of each file, in order. OpenRLHF works after each, since the file with the new flag is last."""
    parsed: Any = whatthepatch.parse_patch(DIFF.read_text(encoding="utf-8"))
    return {diff.header.new_path.removeprefix("openrlhf/"): diff for diff in parsed}


def verify(package: Path) -> None:
    patched = _which_are_patched(package).values()
    if not all(patched):
        state = "only partly patched" if any(patched) else "not patched"
        raise GrpoError(f"OpenRLHF in {package} is {state}. Run: grpo-plugins openrlhf patch")


def set_patched(package: Path, patched: bool) -> bool:
    """Apply or revert the patch, and return whether anything changed.

    After a failure nothing has, and after a kill either direction finishes the job.
    """
    names = [name for name, state in _which_are_patched(package).items() if state != patched]
    done = []
    try:
        for name in names if patched else reversed(names):
            _convert(package / name, diffs()[name], patched)
            done.append(name)
    except OSError as error:
        with suppress(OSError):  # what cannot be undone is as after a kill
            for name in reversed(done):
                _convert(package / name, diffs()[name], not patched)
        raise GrpoError(f"Cannot change OpenRLHF in {package}: {error}") from None
    return bool(done)


def _which_are_patched(package: Path) -> dict[str, bool]:
    """Return whether each file is patched. Each must have one of the two git blob ids that the diff names."""
    states, edited = {}, []
    for name, diff in diffs().items():
        blob_id = _blob_id(package / name)
        states[name] = blob_id == diff.header.new_version
        if blob_id not in (diff.header.old_version, diff.header.new_version):
            edited.append(name)
    if edited:
        raise GrpoError(
            f"In {package}, these files match neither OpenRLHF {VERSION} nor this patch: {', '.join(edited)}. "
            f"Keep a copy of your edits, run `pip install --force-reinstall --no-deps openrlhf=={VERSION}`, "
            "and delete any of them that remains changed."
        )
    return states


def _blob_id(path: Path) -> str:
    if not path.exists():
        return "0" * 40
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()


def _convert(path: Path, diff: Any, patched: bool) -> None:
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    if lines := whatthepatch.apply_diff(diff, text, reverse=not patched):
        with written_whole(path) as file:  # a new file, so that an installer's hard-linked cache stays as it is
            file.write("".join(f"{line}\n" for line in lines).encode())
            shutil.copymode(path if path.exists() else path.with_name("__init__.py"), file.name)
    else:
        path.unlink()

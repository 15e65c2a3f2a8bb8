"""`grpo-plugins show`"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpo_plugins.errors import DataError, suggest
from grpo_plugins.inspection.text import visible

if TYPE_CHECKING:
    from grpo_plugins.inspection.samples import Group


def show(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The step to print. [default: the last; with --json, all]")
    ] = None,
    source: Annotated[str | None, typer.Option(metavar="S", help="Only the groups of this data source.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each response.")] = False,
) -> None:
    """Print a run's stored samples: prompts, responses, rewards and advantages."""
    from grpo_plugins.inspection.samples import read_groups

    files = _files(run.expanduser())
    span = f"{min(files)} to {max(files)}" if len(files) > 1 else str(min(files))
    if step is not None and step not in files:
        raise DataError(f"{run} has no samples of step {step}. Its steps are {span}.")
    steps = [step] if step is not None else list(files) if as_json else list(reversed(files))
    sources, shown = set[str](), 0
    for number in steps:
        for place, group in enumerate(read_groups(files[number]), start=1):
            sources.add(group.source)
            if source in (None, group.source):
                shown += 1
                _print(map(json.dumps, _objects(group, place)) if as_json else _lines(group, place))
        if shown and not as_json:
            break
    if not shown and source is not None:
        where = run if step is None else f"Step {step}"
        raise DataError(visible(f"{where} has no stored group of the source {source}. {suggest(source, sources)}"))
    if step is None and not as_json and len(files) > 1:
        print(f"The run has samples of steps {span}. --step chooses one.")


def _files(run: Path) -> dict[int, Path]:
    from grpo_plugins.inspection.samples import FOLDER, stored_steps

    if not run.is_dir():
        raise DataError(f"{run} is not a folder. Name a run's folder, as given to --out.")
    if files := stored_steps(run):
        return files
    if inner := next((found for depth in ("*", "*/*") for found in sorted(run.glob(f"{depth}/{FOLDER}"))), None):
        raise DataError(f"{run} holds several runs. Name one, such as {inner.parent}.")
    raise DataError(
        f"{run} has no stored samples. A run stores them after each step, from release 0.4.0 on, unless "
        "store_samples=none."
    )


def _print(lines: Iterator[str]) -> None:
    text, encoding = "".join(f"{line}\n" for line in lines), sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))


def _objects(group: "Group", place: int) -> Iterator[dict[str, Any]]:
    shared = {"step": group.step, "source": group.source, "group": place, "kind": group.kind}
    for row in group.rows:
        texts = {"prompt": row.prompt or group.prompt, "response": "".join(turn.text for turn in row.turns)}
        yield shared | row.model_dump() | texts


def _lines(group: "Group", place: int) -> Iterator[str]:
    yield f"=== step {group.step}, group {place}, {_one_line(group.title())}"
    yield from _quoted("prompt", group.prompt)
    for row in group.rows:
        status = "" if row.status == "trained" else f" {row.status.upper()}"
        yield f"\n--- response {row.number}{status}: {row.figures()}".removesuffix(": ")
        if row.why:
            yield from _named("why", row.why)
        if row.prompt:
            yield from _quoted("its own prompt", row.prompt)
        for turn in row.turns:
            yield from _quoted(row.turn_title(turn), turn.text)
        for name, value in row.parts.items():
            yield from _named(name, f"{value:.4g}" if isinstance(value, float) else str(value))
    yield ""


def _named(name: str, text: str) -> Iterator[str]:
    if "\n" in text:
        yield from _quoted(name, text)
    else:
        yield f"  {_one_line(name)}: {visible(text)}"


def _quoted(title: str, text: str) -> Iterator[str]:
    """Yield a text's lines, each marked so that none can pass for one of ours."""
    if title:
        yield f"  {_one_line(title)}:"
    yield from (f"  | {line}" for line in visible(text).split("\n"))


def _one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")

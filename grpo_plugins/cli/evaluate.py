"""`grpo-plugins eval`"""

import contextlib
import json
import shlex
import sys
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from grpo_plugins.cli.check import Overrides, checked_launch, importing_verl
from grpo_plugins.errors import GrpoError
from grpo_plugins.evaluation.settings import EvalSettings

if TYPE_CHECKING:
    from grpo_plugins.hosts.verl.evaluation.engines import Engine, Evaluation


def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL_OR_RUN", help="A model's name or folder, a checkpoint, a run or a sweep.")
    ],
    overrides: Overrides = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(help="A prepared or raw file of problems. Repeatable. Default: the run's validation data."),
    ] = None,
    n: Annotated[int, typer.Option("--n", "-n", help="Samples for each problem.")] = 8,
    task: Annotated[
        str | None, typer.Option(help="Whose reward to use. Default: the run's, or the one that suits the data.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the run's, or 1.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the run's, or 1.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest response. Default: the run's, or 3072.")] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the results. [default: evals/NAME-TIME]")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure a model's pass@k on held-out problems, through verl's rollout."""
    settings = EvalSettings(
        files=tuple(path.expanduser() for path in data or ()),
        n=n,
        task=task,
        temperature=temperature,
        top_p=top_p,
        max_tokens=max_tokens,
        overrides=tuple(overrides or ()),
    )
    name = Path(model).resolve().name
    out = (out or Path("evals", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")).expanduser().resolve()
    with contextlib.redirect_stdout(sys.stderr):  # Only the results go to stdout.
        results = _evaluate(model, settings, out)
    if as_json:
        print(json.dumps(results.get("", results), indent=2))
    else:
        print(f"{_summary(results, out)}\n\nThe results are in {out}")


def _summary(results: dict[str, dict[str, Any]], out: Path) -> str:
    from grpo_plugins.evaluation.scores import summary
    from grpo_plugins.report.comparison import compare
    from grpo_plugins.report.export import summary_as

    if "" in results:
        scores = summary(results[""]["sources"])
    else:
        scores = summary_as("markdown", compare([str(out / label) for label in results])).rstrip()
    # The notes come again, since verl's start has pushed them off the screen.
    notes = dict.fromkeys(note for each in results.values() for note in each["notes"])
    reward = f"Scored by the reward {next(iter(results.values()))['reward']}."
    return "\n".join([*notes, reward, "", scores])


def _evaluate(model: str, settings: EvalSettings, out: Path) -> dict[str, dict[str, Any]]:
    """Return each model's results, by its folder under `out`."""
    print("Checking the evaluation.", flush=True)
    with importing_verl():
        from grpo_plugins.cli.process import locked_log
        from grpo_plugins.evaluation.results import check_out
        from grpo_plugins.hosts.verl.evaluation.engines import Evaluation
        from grpo_plugins.hosts.verl.evaluation.subjects import find_subjects

        subjects, notes = find_subjects(model)
        check_out(out, subjects)
        evaluation = Evaluation(subjects, settings, out)
    with locked_log(out) as log:
        engines = evaluation.checked_engines(checked_launch)
        print(*notes, *evaluation.describe(engines[0]), sep="\n")
        results: dict[str, dict[str, Any]] = {}
        for engine in engines:
            results |= _run(evaluation, engine, log)
    return {label: results[label] for label in subjects}


def _run(evaluation: "Evaluation", engine: "Engine", log: IO[bytes]) -> dict[str, dict[str, Any]]:
    from grpo_plugins.cli.process import run_to_the_end

    print(f"\nverl's own command:\n  {shlex.join(engine.command)}\n")
    progress = _Progress(list(engine.generations.values()), evaluation.responses_each)
    try:
        if_stopped = "Only the models that had finished were scored."
        run_to_the_end(engine.command, log, engine.launch.secrets, progress, if_stopped)
    finally:
        results = evaluation.write_results(engine)
    if len(results) < len(engine.generations):
        raise GrpoError(f"verl wrote nothing to {engine.folder}. On a cluster, --out must be on shared storage.")
    return results


class _Progress(contextlib.AbstractContextManager):
    """Counts the lines of the generations as they are written, one file after another."""

    def __init__(self, paths: list[Path], lines_each: int) -> None:
        self._paths, self._lines_each = paths, lines_each
        self._offsets, self._lines = dict.fromkeys(paths, 0), dict.fromkeys(paths, 0)

    def __exit__(self, *_: Any) -> None:
        self.refresh()

    def refresh(self) -> None:
        from grpo_plugins.evaluation.results import UNFINISHED

        before = sum(self._lines.values())
        for path in self._paths:
            if path.exists():
                self._lines[path] = self._lines_each
                continue
            with contextlib.suppress(FileNotFoundError), path.with_suffix(UNFINISHED).open("rb") as file:
                file.seek(self._offsets[path])
                self._lines[path] += sum(line.endswith(b"\n") for line in file)
                self._offsets[path] = file.tell()
        if (done := sum(self._lines.values())) > before:
            print(f"Generated {done:,} of {self._lines_each * len(self._paths):,} responses", flush=True)

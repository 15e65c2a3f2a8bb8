"""The files that `eval` leaves for one model."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from grpo_plugins.errors import ConfigError
from grpo_plugins.evaluation.problems import SOURCE_COLUMN
from grpo_plugins.evaluation.scores import counts_table, read_generations, score_sources
from grpo_plugins.evaluation.subject import Subject
from grpo_plugins.files import written_whole

FORMAT_VERSION = 1
UNFINISHED = ".unfinished"
"""The suffix of the generations while they are being written."""


def check_out(out: Path, subjects: Mapping[str, Subject]) -> None:
    for label, subject in subjects.items():
        place = out / label
        for folder in subject.folders:
            if place.is_relative_to(folder):
                raise ConfigError(f"{place} is inside {folder}, which `eval` never changes. Choose another --out.")
        for name in ("eval.json", "generations.jsonl", "problems.csv", "run.json"):
            for folder in (out, place):
                if (folder / name).exists():
                    raise ConfigError(f"{folder} already holds {name}. Choose another --out.")


def problem_digests(problems: pa.Table) -> dict[str, str]:
    """Return a digest of each source's prompts and references. The rows' order and the file's format do not count."""
    rows = defaultdict(list)
    for row in problems.to_pylist():
        # A table with several files has the columns of them all, so the empty ones are left out.
        extra = {name: value for name, value in (row.get("extra_info") or {}).items() if value and name != "index"}
        media = [row.get(name) or None for name in ("images", "videos")]
        problem = [row["prompt"], (row.get("reward_model") or {}).get("ground_truth"), extra, media]
        rows[row[SOURCE_COLUMN]].append(hashlib.sha256(json.dumps(problem, sort_keys=True, default=str).encode()))
    return {
        source: "sha256:" + hashlib.sha256(b"".join(sorted(each.digest() for each in digests))).hexdigest()
        for source, digests in rows.items()
    }


def write_results(
    generations: Path, folder: Path, subject: Subject, record: dict[str, Any], digests: Mapping[str, str]
) -> dict[str, Any]:
    """Score the generations and move them into `folder`. Returns its eval.json, which includes `record`."""
    counts = read_generations(generations)
    sources = score_sources(counts, record["n"])
    results = {
        "format_version": FORMAT_VERSION,
        "model": subject.weights,
        "run": subject.run and str(subject.run),
        "step": subject.step,
        **record,
        "sources": {source: scores | {"content": digests[source]} for source, scores in sources.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    generations.replace(folder / "generations.jsonl")
    for name, text in {"problems.csv": counts_table(counts), "eval.json": json.dumps(results, indent=2)}.items():
        with written_whole(folder / name) as file:
            file.write(text.encode())
    return results

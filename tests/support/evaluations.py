"""Made-up results of `eval`."""

import json
from pathlib import Path


def write_evaluation(name, run, rate, step=2, source="aime", scores=None, **changes):
    """`scores` change the source's results, and `changes` the rest of eval.json."""
    plain = {"problems": 30, "pass@1": rate, "pass@2": 1.5 * rate, "avg@2": rate, "intervals": {"pass@1": [0.01, 0.9]}}
    record = {"format_version": 1, "model": "base", "run": run and str(Path(run).absolute()), "step": step, "n": 2}
    record["sources"] = {source: plain | {"mean_length": 700, "truncated_share": 0} | (scores or {})}
    Path(name).mkdir(parents=True)
    Path(name, "eval.json").write_text(json.dumps(record | changes))
    Path(name, "generations.jsonl").write_text('{"input": "x", "score": 1}\n')

"""Reads the `eval.json` that `grpo-plugins eval` writes."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, FiniteFloat, ValidationError

from grpo_plugins.errors import DataError

EVAL_NAME = "eval.json"
MEAN_REWARD = "mean_reward"


class Scores(BaseModel, extra="allow"):
    """One data source's results. The fields that are not named here are pass@k, avg@n and the lengths."""

    problems: int
    content: str | None = None
    """A digest of the problems. Results from before 0.4.0 have none."""
    measure: str | None = None
    benchmark: str = ""
    """The source's name in the file. The report may add to a name, to tell results under other conditions apart."""
    intervals: dict[str, tuple[FiniteFloat, FiniteFloat] | None] = {}

    @property
    def values(self) -> dict[str, float]:
        extra: dict[str, Any] = self.model_extra or {}
        return {key: value for key, value in extra.items() if isinstance(value, int | float) and abs(value) < 1e100}

    @property
    def is_graded(self) -> bool:
        """Whether the reward has degrees and no notion of a right answer, so that pass@k means nothing."""
        if self.measure:
            return self.measure == MEAN_REWARD
        return self.values.get("pass@1") == 0 and self.values.get(MEAN_REWARD, 0) > 0


class Evaluation(BaseModel):
    format_version: Literal[1]
    model: str
    run: Path | None = None
    step: int | None = None
    n: int | None = None
    sampling: dict[str, Any] = {}
    made_from: dict[str, Any] = {}
    sources: dict[str, Scores]

    def conditions(self, source: str) -> dict[str, Any]:
        """Return all that must agree between two results on this source. `n` may differ, as pass@k is unbiased."""
        scores = self.sources[source]
        return (
            sampling_conditions(self.sampling)
            | {"problems": scores.problems, "content": scores.content}
            | self.made_from
        )


def sampling_conditions(sampling: dict[str, Any]) -> dict[str, Any]:
    """Return the sampling settings that affect a result. Greedy decoding reads neither top_p nor top_k."""
    return sampling | {"top_p": None, "top_k": None} if sampling.get("temperature") == 0 else sampling


def read_evaluation(path: Path) -> Evaluation:
    try:
        return Evaluation.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path}: {error}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"] == ("format_version",) and isinstance(fault["input"], int):
            raise DataError(f"{path} has format version {fault['input']}. Upgrade grpo-plugins to read it.") from None
        place = ".".join(map(str, fault["loc"])) or "the file"
        raise DataError(f"{path} is not a result of `grpo-plugins eval` ({place}: {fault['msg']}).") from None

import math
from typing import Literal

from torch import Tensor

from grpo_plugins import TIE_SPREAD, Groups, declare


@declare(
    hints=True,
    columns=lambda options: (options["column"],) if options["source"] == "reference" else ("response_text", "acc"),
)
def show_solution(
    groups: Groups,
    *,
    source: Literal["reference", "sibling"] = "reference",
    column: str = "ground_truth",
    before: str = "\n\nThis is a correct solution:\n",
    after: str = "\n\nNow solve the problem in your own way.",
) -> Tensor:
    """Shows the teacher a solution, between `before` and `after`. The rewards stay as they are.

    The solution is the data's `column`, or under `source=sibling` the shortest other response of the group whose `acc`
    is 1. A row with no solution gets no hint. RLSD (arXiv 2604.03128) shows the reference answer.
    """
    if source == "reference":
        solutions = [list(map(_text, group)) for group in groups.column(column, allow_missing=True).tolist()]
    else:
        right = (groups.column("acc") >= 1 - TIE_SPREAD).tolist()
        solutions = [_siblings(*group) for group in zip(groups.column("response_text").tolist(), right, strict=True)]
    groups.hint([[text and before + text + after for text in group] for group in solutions])
    return groups.rewards


def _text(value: object) -> str:
    if isinstance(value, float):  # a column of numbers
        return "" if math.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value)


def _siblings(responses: list[str], right: list[bool]) -> list[str]:
    best = sorted((len(text), text, number) for number, text in enumerate(responses) if right[number])[:2]
    return [next((text for _, text, number in best if number != own), "") for own in range(len(responses))]

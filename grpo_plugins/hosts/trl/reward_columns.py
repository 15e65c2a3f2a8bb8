"""The columns that reward functions report through TRL's `log_extra`, which appends to one list for each name."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from grpo_plugins.errors import DataError


def one_value_a_row(logged: Mapping[str, list], rows: int, read: Collection[str]) -> dict[str, list]:
    """Merge the columns that have the same name. If they disagree, store the second as `NAME_2`.

    `read` holds the names that the method depends on, for which a second opinion is an error.
    """
    columns = {}
    for name, values in logged.items():
        if not values or len(values) % rows:
            raise DataError(f"log_extra got {len(values)} values of {name!r} for {rows} completions. Give one each.")
        # A tensor would arrive in every process on its sender's device.
        values = [value.tolist() if isinstance(value, torch.Tensor) else value for value in values]
        merged = columns[name] = values[:rows]
        for start in range(rows, len(values), rows):
            pairs = list(zip(merged, values[start : start + rows], strict=True))
            if all(_agree(*pair) for pair in pairs):
                merged[:] = [second if first is None else first for first, second in pairs]
            elif name in read:
                raise DataError(
                    f"Two reward functions report different values of {name!r}, which the method reads. "
                    "Give one of the two columns another name."
                )
            else:
                columns[f"{name}_{start // rows + 1}"] = [second for _, second in pairs]
    return columns


def _agree(first: Any, second: Any) -> bool:
    return first is None or second is None or repr(first) == repr(second) or (first == second) is True

"""Turns the tokens of an episode into a row that a person can read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from grpo_plugins.api.sample import message_text
from grpo_plugins.hosts.verl.learner.lean.prefixes import common_length
from grpo_plugins.inspection.samples import Row, Turn


class Output(NamedTuple):
    """One output of an episode. All but the prompt have an entry for each token of the response."""

    prompt: np.ndarray
    response: np.ndarray
    own: np.ndarray
    """Whether the model sampled the token."""
    advantages: np.ndarray | None = None
    """Each token's advantage, which is NaN on a token that is not trained on."""


def prompt_text(messages: Sequence[Mapping[str, Any]]) -> str:
    if len(messages) == 1 and messages[0].get("role") == "user":
        return _storable(message_text(messages[0]))
    return _storable("\n\n".join(f"[{message.get('role')}]\n{message_text(message)}" for message in messages))


def episode_row(tokenizer: Any, outputs: Sequence[Output], reported: Mapping[str, Any], **known: Any) -> Row:
    """Return an episode as a row. `known` has the row's fields that its tokens do not give."""
    advantages = [output.advantages for output in outputs if output.advantages is not None]
    known = {name: _storable(value) if isinstance(value, str) else value for name, value in known.items()}
    parts = {str(name): value for name, value in reported.items() if name != "score" and value is not None}
    return Row(
        turns=list(_turns(tokenizer, outputs)),
        parts={_storable(name): _part(value) for name, value in parts.items()},
        advantage=_mean(np.concatenate(advantages)) if advantages else None,
        tokens=sum(int(output.own.sum()) for output in outputs),
        **known,
    )


def _turns(tokenizer: Any, outputs: Sequence[Output]) -> Iterator[Turn]:
    def text(tokens: np.ndarray) -> str:
        # Special tokens stay, since they mark reasoning and tool calls. The last one only ends the turn.
        return tokenizer.decode(tokens.tolist()).removesuffix(tokenizer.eos_token or "")

    seen = None
    for output in outputs:
        if seen is not None and len(news := output.prompt[common_length(seen, output.prompt) :]):
            yield Turn(by="environment", text=text(news))
        seen = np.concatenate([output.prompt, output.response])
        changes = np.flatnonzero(np.diff(output.own)) + 1
        for start, stop in pairwise([0, *changes, len(output.own)]) if len(output.own) else ():
            advantage = None if output.advantages is None else _mean(output.advantages[start:stop])
            by: Any = "model" if output.own[start] else "environment"
            yield Turn(by=by, text=text(output.response[start:stop]), advantage=advantage)


def _mean(advantages: np.ndarray) -> float | None:
    trained = advantages[~np.isnan(advantages)]
    return float(f"{trained.mean(dtype=float):.7g}") if len(trained) else None  # all the digits that float32 has


def _part(value: Any) -> Any:
    """Return a part of the reward as it is stored.

    A number stays one, and anything else becomes text, which can be shortened.
    """
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, int):
        return value
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    return _storable(str(value))


def _storable(text: str) -> str:
    """Return a text without any half of a surrogate pair, for which UTF-8 has no place."""
    return text.encode(errors="backslashreplace").decode()

"""Finds the held-out problems that are also in the training data.

Prompts are compared by what their user says, without case, spacing or the marks that only lay out a formula. A held-out
prompt first loses its instructions: those on the answer's format, and the opening and closing sentences that most of
its source's prompts share. What is left counts as trained on if a training prompt contains it. A problem that is
short or has no rare word can stand inside another by chance, so it must have the same answer too.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from grpo_plugins.data.instructions import without_format_instructions
from grpo_plugins.data.text import plain_text
from grpo_plugins.errors import DataError

_TYPESETTING = re.compile(r"\\(?:left|right|displaystyle|q?quad|[dt](?=frac)|[,;:! ()\[\]])")
_TOKEN = re.compile(r"\d+|[^\W\d_]+|[^\s${}\\]")
_SENTENCE_END = re.compile(r"(?<=[.?!:])(?=\s)|(?<=[\n\u3002])")
_MEDIA = re.compile(r"<(?:image|video|audio)>")
_PADDING_ZEROS = re.compile(r"^0+(?=\d)|\.0+$")
_TOKENS_IN_A_LONG_PROBLEM = 20
_MOST_PROBLEMS_PER_WORD = 32
"""The most problems filed under one word, which bounds the work for a training row.

Further look-alikes are found only by their whole prompt.
"""


class Problem(NamedTuple):
    source: str
    text: str
    answer: Any

    @classmethod
    def of(cls, row: dict[str, Any], source: Any = "", prompt_key: str = "prompt") -> "Problem":
        """Make a problem from a row in verl's format.

        A prompt with a picture gets no text, since its words do not say which it is.
        """
        prompt, reward = row.get(prompt_key), row.get("reward_model")
        messages = [message for message in prompt if isinstance(message, dict)] if isinstance(prompt, list) else []
        contents = [message.get("content") for message in messages if message.get("role") == "user"]
        text = "\n".join(content for content in contents if isinstance(content, str))
        answer = reward.get("ground_truth") if isinstance(reward, dict) else None
        return cls(str(source), "" if _MEDIA.search(text) else text, answer)


def overlap_lines(held_out: Sequence[Problem], training: Iterable[Problem]) -> list[str]:
    """A line for each source of `held_out` that shares problems with `training`, which is read once."""
    shared: dict[str, list[Problem]] = defaultdict(list)
    for position in sorted(_trained_on(held_out, training)):
        shared[held_out[position].source].append(held_out[position])
    totals = Counter(problem.source for problem in held_out)
    return [
        f"{len(problems):,} of the {totals[source]:,} problems of {source} are also in the training data, "
        f"such as {problems[0].text[:60]!r}"
        for source, problems in shared.items()
    ]


def _trained_on(held_out: Sequence[Problem], training: Iterable[Problem]) -> set[int]:
    """Return the positions in `held_out` of the problems that are also in `training`."""
    whole: dict[str, list[int]] = defaultdict(list)
    for position, problem in enumerate(held_out):
        if problem.text:
            whole[_spelled(_tokens(problem.text))].append(position)
    parts = _Parts(held_out)
    found: set[int] = set()
    for problem in training:
        tokens = _tokens(problem.text)
        text = _spelled(tokens)
        found.update(whole.pop(text, ()), parts.inside(text, tokens, problem.answer))
    return found


class _Parts:
    """The held-out problems without their instructions, each filed under its rarest word and the answer it needs."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        bare = [_tokens(text) for text in _without_instructions(problems)]
        uses = Counter(token for tokens in bare for token in set(tokens))
        self._filed: dict[str, dict[str | None, dict[str, list[int]]]] = defaultdict(lambda: defaultdict(dict))
        for position, tokens in enumerate(bare):
            if tokens:
                word = min(tokens, key=lambda token: (uses[token], -len(token)))
                distinctive = len(tokens) >= _TOKENS_IN_A_LONG_PROBLEM and uses[word] <= _MOST_PROBLEMS_PER_WORD
                answer = None if distinctive else _loosely(problems[position].answer)
                texts, text = self._filed[word][answer], _spelled(tokens)
                if text in texts or len(texts) < _MOST_PROBLEMS_PER_WORD:
                    texts.setdefault(text, []).append(position)

    def inside(self, text: str, tokens: list[str], answer: Any) -> list[int]:
        """The positions of the problems that a training prompt contains. Each is given only once."""
        found: list[int] = []
        words = self._filed.keys() & set(tokens)
        for needed in (None, _loosely(answer)) if words else ():
            for texts in filter(None, (self._filed[word].get(needed) for word in words)):
                for part in [part for part in texts if part in text]:
                    found += texts.pop(part)
        return found


def _without_instructions(problems: Sequence[Problem]) -> list[str]:
    sentences = {(source, text): _sentences(text) for source, text, _ in problems}
    totals = Counter(source for source, _ in sentences)
    uses = Counter((source, sentence) for (source, _), parts in sentences.items() for sentence in set(parts))
    bare = []
    for source, text, _ in problems:
        parts, most = sentences[source, text], max(totals[source] / 2, 1)
        own = [position for position, sentence in enumerate(parts) if uses[source, sentence] <= most]
        bare.append(" ".join(parts[own[0] : own[-1] + 1] if own else parts))
    return bare


def _sentences(text: str) -> list[str]:
    with suppress(DataError):  # The instruction is mixed with the problem, so both stay.
        text = without_format_instructions(text)
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _tokens(text: str) -> list[str]:
    return _TOKEN.findall(_TYPESETTING.sub(" ", plain_text(text).casefold()))


def _spelled(tokens: list[str]) -> str:
    """Join the tokens with a space around each, so that 12 is not found inside 112."""
    return f" {' '.join(tokens)} "


def _loosely(answer: Any) -> str:
    return _PADDING_ZEROS.sub("", "".join(_tokens(str(answer))))

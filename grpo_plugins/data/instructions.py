"""Finds the sentences in a prompt that say how to mark the answer, and takes them out."""

import re
from functools import lru_cache
from typing import Any

from grpo_plugins.errors import DataError

_OTHER_FORMAT = re.compile(
    r"""(?<!\#)\#{4}(?!\#)(?:\ ?\d+)?
    | </?(?:final_)?answer>
    | (?: ["'`*\u201c\u2018] | \b(?:form|format|with|after|by|as|like|prefix|phrase|line):?\s+ )
      (?: (?:(?:Final|FINAL)\ )?(?:Answer|ANSWER)\**: | Final\ answer: | [Tt]he\ (?:final\ )?answer\ is\b ) (?:\ ?\d+)?
    """,
    re.VERBOSE,
)
_BOX = re.compile(r"\\boxed(?!\{[^}]*\d)")  # A box with a number in it belongs to a worked example.
# Most questions have none of these, and a plain search is many times quicker than the patterns.
_SIGNS = ("####", "answer>", "nswer:", "Answer*", "ANSWER", "answer is", "\\boxed")
_NO_BOX = re.compile(r"\b(?:not|never|without|n't)\b[^.\n]{0,30}\\boxed")
_ASKS = re.compile(
    r"\b(?:put|output|write|give|provide|end|finish|conclude|return|place|present|enclosed?|wrap|state|format|respond"
    r"|reply|prefix|mark|use|should|must)\b",
    re.IGNORECASE,
)
_ABOUT_THE_ANSWER = re.compile(r"answer|result|response|solution", re.IGNORECASE)
_SENTENCE_END = re.compile(r"""((?:(?<=[.?!])|(?<=[.?!]["'\u201d]))(?<!e\.g\.) +(?=[A-Z])|(?<![:\s]) *\n\s*)""")
_WORD = re.compile(r"[^\W_]+")
# A stretch that holds no other words than these says nothing about the problem itself, and can go.
_INSTRUCTION_WORDS = frozenset(
    """
    a abcd abcde abcdefghij about actual after always an and answer answering answers are as at b be before between box
    boxed by c carefully choice choices chosen clearly command conclude correct d do e enclose enclosed end exact
    exactly example final finally finish first followed following for form format g give given here i in inside into is
    it its just last let letter letters like line make mark marker marks math multiple must n need new not number
    numeric numerical of on one only option options or output own phrase place please prefix present problem process
    provide put question quotes reason reasoning remember reply respectively respond response result return s separate
    should show single solution solve state step steps sure tag tags that the then think this through to use using value
    very where with within without work wrap write x you your
    """.split()  # noqa: SIM905
)


def other_format_asked(prompt: Any) -> str | None:
    """The sentence of a list of messages that asks for the answer in another form, if no sentence asks for a box."""
    messages = [message for message in prompt if isinstance(message, dict)] if isinstance(prompt, list) else []
    texts = [message["content"] for message in messages if isinstance(message.get("content"), str)]
    if not any(sign in text for text in texts for sign in _SIGNS) or not any(map(_OTHER_FORMAT.search, texts)):
        return None
    sentences = [sentence for text in texts for sentence in _SENTENCE_END.split(text)]
    if any(_asks_for(_BOX, sentence) and not _NO_BOX.search(sentence) for sentence in sentences):
        return None
    return next((sentence for sentence in sentences if _asks_for(_OTHER_FORMAT, sentence)), None)


def without_format_instructions(text: str) -> str:
    """Return a prompt without its instructions on the answer's format.

    Raises DataError if a request for another format is so mixed with the problem that it cannot be taken out.
    """
    if not any(map(text.__contains__, _SIGNS)):
        return text
    parts = _SENTENCE_END.split(text)
    sentences, gaps = parts[::2], [*parts[1::2], ""]
    kept = list(map(_without_instruction, sentences))
    if kept == sentences:
        return text
    pieces: list[str] = []
    for sentence, gap in zip(kept, gaps, strict=True):
        if sentence and not _only_asks_for_steps(sentence):
            pieces += [sentence, gap]
        elif pieces:
            pieces[-1] = max(pieces[-1], gap, key=lambda space: space.count("\n"))
    return "".join(pieces).strip()


def _asks_for(mark: re.Pattern[str], sentence: str) -> bool:
    if not mark.search(sentence) or sentence.startswith("####"):  # a Markdown heading, or a worked example's answer
        return False
    return bool(_ASKS.search(sentence) and _ABOUT_THE_ANSWER.search(sentence))


@lru_cache(maxsize=256)
def _without_instruction(sentence: str) -> str:
    other_format = _asks_for(_OTHER_FORMAT, sentence)
    if not other_format and not _asks_for(_BOX, sentence):
        return sentence
    # An instruction may follow a question that has no full stop, so it starts at a capital after the last other word.
    masked = _OTHER_FORMAT.sub(lambda mark: " " * len(mark[0]), sentence)
    start = len(sentence)
    for word in reversed(list(_WORD.finditer(masked))):
        if word[0].lower() not in _INSTRUCTION_WORDS:
            break
        if word[0].istitle() and len(word[0]) > 1:
            start = word.start()
    else:
        start = word.start()
    if not sentence[:start].strip("*_-(\"' "):
        return ""
    if _asks_for(_OTHER_FORMAT if other_format else _BOX, sentence[start:]):
        return _without_instruction(sentence[:start].rstrip())
    if other_format:
        raise DataError(
            f"the prompt asks for another answer format, in words that may belong to the problem: {sentence!r:.200}. "
            "Name the words to take out with --remove-text."
        )
    return sentence


def _only_asks_for_steps(sentence: str) -> bool:
    words = _WORD.findall(sentence.lower())
    return "step by step" in " ".join(words) and _INSTRUCTION_WORDS.issuperset(words)

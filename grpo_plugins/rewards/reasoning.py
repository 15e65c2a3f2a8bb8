"""The one rule that separates a model's reasoning from its answer."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

TAGS = {
    "<think>": "</think>",  # DeepSeek, Qwen, GLM, OLMo and most others
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi-VL
    "<|open|>think<|sep|>": "<|close|>think<|sep|>",  # Kimi K3
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<|content_thinking|>": "<|content_text|>",  # Inkling
    "to=self<|message|>": "to=user<|message|>",  # Muse
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
}
"""The tag that opens a block of reasoning, and the tag that closes it."""
_THINK = r"(?:\w{1,12}[:|])?think(?:[:_]\w{1,16})?"
_FAMILIES = {
    rf"<{_THINK}>": rf"</{_THINK}>",  # <seed:think>, <mm:think>, <ifm|think_fast>
    # <|START_THINKING|>, <|begin_of_thought|>, <|plamo:begin_think:plamo|>, <|think_start|>
    r"<\|(?i:(?:\w{1,12}:)?(?:start|begin)_(?:of_)?(?:think|thought|reason)[\w:]{0,16}|think\w{0,3}_start)\|>": (
        r"<\|(?i:(?:\w{1,12}:)?end_(?:of_)?(?:think|thought|reason)[\w:]{0,16}|think\w{0,3}_end)\|>"
    ),
    # gpt-oss: a header may name a recipient or a format, and only the final channel is for the user.
    r"<\|channel\|>(?!final)": r"<\|channel\|>final[^<]{0,80}+(?:<\|constrain\|>[^<]{0,80}+)?<\|message\|>",
}
_OPENING = re.compile("|".join([*map(re.escape, TAGS), *_FAMILIES]))
_CLOSING = re.compile("|".join([*map(re.escape, TAGS.values()), *_FAMILIES.values()]))
# These could also be part of an answer, such as an element of its XML, so they count only at the very start.
_PLAIN_WORDS = "(?i:thinking|thoughts?|reasoning|reason|scratchpad)"
_PLAIN_OPENING = re.compile(rf"<{_PLAIN_WORDS}>|Here(?: is|'s) my thought process:")
_PLAIN_CLOSING = re.compile(rf"</{_PLAIN_WORDS}>|Here(?: is|'s) my response:")
_TAG_PIECE = re.compile(r"<.*?>|\[.*?\]|◁.*?▷")
_FRAMING = re.compile(r"<\|(?:open|close)\|>(?:response|message)<\|sep\|>")  # around Kimi K3's answer
_TOOL_CALL = re.compile(
    r"<((?:\w{1,12}:)?(?:tool_calls?|function_calls?))>.*?(?:</\1>|\Z)"
    r"|<\|START_ACTION\|>.*?(?:<\|END_ACTION\|>|\Z)|(?:\[TOOL_CALLS\]|<\|python_tag\|>).*"
    r"|<[|\uff5c]tool.calls.(?:section.)?begin[|\uff5c]>.*?(?:<[|\uff5c]tool.calls.(?:section.)?end[|\uff5c]>|\Z)",
    re.DOTALL,
)
ANSWER_KEY = "after_reasoning"
"""The key of `extra_info` under which a host gives a reward the result of `answer_from_tokens`."""
_PROMPT_ENDING = 32
"""How many of a prompt's last tokens are read: enough for any tag and the white space after it."""


def final_answer(response: str, opened: bool = False) -> str:
    """The text after the last block of reasoning, or the whole response if it has no such block.

    A response that ends inside a block was cut off before it answered, so its answer is empty.
    `opened` says that the prompt opened a block, in which case the response has no opening tag of its own.
    """
    closings = list(_CLOSING.finditer(response))
    if not closings and (opened or _PLAIN_OPENING.match(response.lstrip())):
        closings = list(_PLAIN_CLOSING.finditer(response))[:1]
        if not closings:
            return ""
    answer = response[closings[-1].end() :].lstrip() if closings else response
    return "" if _OPENING.search(answer) else _FRAMING.sub("", answer)


def ends_with_answer(decoded: str, answer: str) -> bool:
    """Whether a decoded response ends with this answer.

    Decoding without special tokens leaves the words of Kimi K3's closing tags behind.
    """
    decoded = decoded.rstrip()
    return any(decoded.removesuffix(words).rstrip().endswith(answer.strip()) for words in ("", "responsemessage"))


def without_tool_calls(answer: str) -> str:
    """Remove the tool calls from an answer, since what a model says to a tool is no answer to the user."""
    return _TOOL_CALL.sub("", answer)


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt, with its chat template applied, ends by opening a block of reasoning."""
    ending = prompt.rstrip()[-200:]
    tags = [*_OPENING.finditer(ending), *_PLAIN_OPENING.finditer(ending)]
    return any(tag.end() == len(ending) for tag in tags)


def answer_from_tokens(tokenizer: Any, prompt_ids: Sequence[int], response_ids: Sequence[int]) -> str | None:
    """The answer, where the decoded response alone would not show it; otherwise None.

    That is when the prompt opened the block, or when the tags are special tokens, which hosts skip as they decode.
    """
    opened = opens_reasoning(tokenizer.decode(prompt_ids[-_PROMPT_ENDING:], skip_special_tokens=False))
    tags = special_tags(tokenizer)
    if not opened and tags.isdisjoint(response_ids):
        return None
    runs = groupby(response_ids, key=tags.__contains__)
    response = "".join(tokenizer.decode(list(run), skip_special_tokens=not is_tag) for is_tag, run in runs)
    return final_answer(response, opened)


@lru_cache(maxsize=8)
def special_tags(tokenizer: Any) -> frozenset[int]:
    """The ids of the tokens that belong to a tag and are special."""
    pieces = {piece for pair in TAGS.items() for piece in _TAG_PIECE.findall("".join(pair))}
    added = tokenizer.get_added_vocab() if hasattr(tokenizer, "get_added_vocab") else {}  # Mistral's own class has none
    patterns = (_OPENING, _CLOSING, _PLAIN_OPENING, _PLAIN_CLOSING)
    pieces |= {text for text in added if any(pattern.fullmatch(text) for pattern in patterns)}
    ids = {piece: tokenizer.convert_tokens_to_ids(piece) for piece in pieces}
    return frozenset(
        token
        for piece, token in ids.items()
        # A token that the tokenizer lacks comes back as None, or as its unknown token.
        if token is not None
        and tokenizer.decode([token], skip_special_tokens=False) == piece
        and not tokenizer.decode([token], skip_special_tokens=True)
    )

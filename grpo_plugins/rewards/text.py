"""Words, sentences and other units of a response, each found in linear time."""

import re
import unicodedata

_WORD = re.compile(r"\w+")
_WORD_OR_SYMBOL = re.compile(r"[^\W_]+|[#$%&@\u2600-\u27bf\U0001f300-\U0001faff]")  # An emoji can be an answer.
_COMPOUND_WORD = re.compile(r"\w++(?:[-'\u2019.]\w++)*+")
_LIST_NUMBER = re.compile(r"^[ \t#*]*+\d++\.(?=[\s*])", re.MULTILINE)
_ABBREVIATION = re.compile(r"\b(?:(?:[A-Za-z]\.){1,4}[A-Za-z]|Mrs?|Ms|Dr|Prof|St|Jr|Sr|vs)\.")
# Latin stops also stand inside numbers and addresses, so they need a space after any closing marks.
# The CJK, Devanagari, Arabic and Urdu stops do not.
_SENTENCE_END = re.compile(r"""[.!?]["'\u201d\u2019\u00bb)\]*_]*+(?!\S)|[\u3002\uff01\uff1f\u0964\u061f\u06d4]""")
_FENCED = re.compile(r"```(?:json|xml)?(.*)```", re.DOTALL | re.IGNORECASE)


def count_words(text: str) -> int:
    """Count the runs of letters and digits, so "don't" is two words, as in IFEval."""
    # `\w` leaves out combining marks, and would cut a Hindi word at each of its vowel signs.
    unmarked = "".join(char for char in text if not unicodedata.category(char).startswith("M"))
    return len(_WORD.findall(unmarked))


def says_nothing(answer: str, prompts: list[str]) -> bool:
    """Whether an answer has no words of its own: none at all, or only copies of a prompt, whole or cut off."""
    own = _spaced_words(answer)
    for prompt in filter(None, map(_spaced_words, prompts)):
        if prompt.startswith(own) and 2 * len(own) > len(prompt):
            return True
        own = own.replace(prompt, "")
    return not own


def _spaced_words(text: str) -> str:
    """Each word between spaces of its own, so that one such text is found in another only at whole words."""
    return "".join(f" {word} " for word in _WORD_OR_SYMBOL.findall(text.casefold()))


def compound_words(text: str) -> list[str]:
    """Words with their inner hyphens, apostrophes and stops: "e-mail", "don't", "U.S"."""
    return _COMPOUND_WORD.findall(text)


def count_sentences(text: str) -> int:
    text = _ABBREVIATION.sub("abbreviation", _LIST_NUMBER.sub("", text))
    return sum(_WORD.search(piece) is not None for piece in _SENTENCE_END.split(text))


def divided_parts(text: str, divider: str) -> list[str]:
    """The text between dividers, stripped. A divider may also open or close the text."""
    inner = text.strip().removeprefix(divider).removesuffix(divider)
    return [part.strip() for part in inner.split(divider)]


def unfenced(text: str) -> str:
    """The text without the Markdown code fence around it, if it has one."""
    text = text.strip()
    return fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text

"""One checker for each constraint id: IFEval's 25 and `detectable_format:xml_format`.

Keyword-only parameters are the constraint's `kwargs`, validated from their annotations.
Responses can be long and degenerate, so no pattern here may backtrack over the text more than once.
"""

import json
import operator
import re
from collections.abc import Callable
from typing import Annotated, Literal, NoReturn
from xml.etree import ElementTree

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, StringConstraints

from grpo_plugins.rewards.language import is_written_in, known_language
from grpo_plugins.rewards.text import compound_words, count_sentences, count_words, divided_parts, unfenced

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Texts = Annotated[list[Text], Field(min_length=1)]
Letter = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Language = Annotated[str, AfterValidator(known_language)]
Relation = Literal["less than", "up to", "at most", "exactly", "at least", "more than"]

_COMPARE: dict[Relation, Callable[[int, int], bool]] = {
    "less than": operator.lt,
    "up to": operator.le,
    "at most": operator.le,
    "exactly": operator.eq,
    "at least": operator.ge,
    "more than": operator.gt,
}


def capital_word_frequency(response: str, *, capital_frequency: NonNegativeInt, capital_relation: Relation) -> bool:
    return _COMPARE[capital_relation](sum(map(str.isupper, compound_words(response))), capital_frequency)


def english_capital(response: str) -> bool:
    return is_written_in(response, "en") and response.isupper()


def english_lowercase(response: str) -> bool:
    return is_written_in(response, "en") and response.islower()


def repeat_prompt(response: str, *, prompt_to_repeat: Text) -> bool:
    return response.lstrip().casefold().startswith(prompt_to_repeat.casefold())


def two_responses(response: str) -> bool:
    parts = divided_parts(response, "******")
    return len(parts) == 2 and all(parts) and parts[0] != parts[1]


def number_placeholders(response: str, *, num_placeholders: NonNegativeInt) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*+\]", response)) >= num_placeholders


def postscript(response: str, *, postscript_marker: Text) -> bool:
    spaced_marker = r"\.\s?".join(map(re.escape, re.split(r"\.(?=.)", postscript_marker)))  # "P. S." counts too.
    return re.search(rf"(?<!\w){spaced_marker}", response, re.IGNORECASE) is not None


def constrained_response(response: str) -> bool:
    return sum(f"My answer is {choice}." in response for choice in ("yes", "no", "maybe")) == 1


def json_format(response: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not JSON")

    try:
        json.loads(unfenced(response), parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True


def xml_format(response: str) -> bool:
    if "<!ENTITY" in response:  # Nested entities expand exponentially.
        return False
    try:
        ElementTree.fromstring(unfenced(response))
    except (ElementTree.ParseError, UnicodeEncodeError):
        return False
    return True


def multiple_sections(response: str, *, section_spliter: Text, num_sections: NonNegativeInt) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d", response)) >= num_sections


def number_bullet_lists(response: str, *, num_bullets: NonNegativeInt) -> bool:
    return len(re.findall(r"^[ \t]*+[*-][ \t]++\S", response, re.MULTILINE)) == num_bullets


def number_highlighted_sections(response: str, *, num_highlights: NonNegativeInt) -> bool:
    # As in Markdown, a star with a space after it is a bullet or a product and opens nothing.
    return len(re.findall(r"\*[^\s*][^\n*]*+\*\*?", response)) >= num_highlights


def title(response: str) -> bool:
    return any(text.strip() for text in re.findall(r"<<([^<>\n]++)>>", response))


def keyword_existence(response: str, *, keywords: Texts) -> bool:
    text = response.casefold()
    return all(keyword.casefold() in text for keyword in keywords)


def forbidden_words(response: str, *, forbidden_words: Texts) -> bool:
    any_word = "|".join(re.escape(word.casefold()) for word in forbidden_words)
    return re.search(rf"(?<!\w)(?:{any_word})(?!\w)", response.casefold()) is None


def keyword_frequency(response: str, *, keyword: Text, frequency: NonNegativeInt, relation: Relation) -> bool:
    return _COMPARE[relation](response.casefold().count(keyword.casefold()), frequency)


def letter_frequency(response: str, *, letter: Letter, let_frequency: NonNegativeInt, let_relation: Relation) -> bool:
    return _COMPARE[let_relation](response.lower().count(letter.lower()), let_frequency)


def response_language(response: str, *, language: Language) -> bool:
    return is_written_in(response, language)


def nth_paragraph_first_word(
    response: str, *, num_paragraphs: PositiveInt, nth_paragraph: PositiveInt, first_word: Text
) -> bool:
    if nth_paragraph > num_paragraphs:
        raise ValueError(f"nth_paragraph is {nth_paragraph}, but num_paragraphs is only {num_paragraphs}")
    paragraphs = [paragraph for paragraph in response.casefold().split("\n\n") if paragraph.strip()]
    opening = rf"[\W_]*?{re.escape(first_word.casefold())}(?!-?[^\W_])"  # Quotes and Markdown may come before it.
    return len(paragraphs) == num_paragraphs and re.match(opening, paragraphs[nth_paragraph - 1]) is not None


def number_paragraphs(response: str, *, num_paragraphs: PositiveInt) -> bool:
    paragraphs = divided_parts(response, "***")
    return len(paragraphs) == num_paragraphs and all(paragraphs)


def number_sentences(response: str, *, num_sentences: NonNegativeInt, relation: Relation) -> bool:
    return _COMPARE[relation](count_sentences(response), num_sentences)


def number_words(response: str, *, num_words: NonNegativeInt, relation: Relation) -> bool:
    return _COMPARE[relation](count_words(response), num_words)


def no_comma(response: str) -> bool:
    return re.search(r"[,\u060c\u3001\uff0c]", response) is None  # Latin, Arabic and CJK commas.


def end_checker(response: str, *, end_phrase: Text) -> bool:
    # A closing quote may follow, since `startend:quotation` can be asked for as well.
    return response.rstrip().rstrip('"').casefold().endswith(end_phrase.rstrip('"').casefold())


def quotation(response: str) -> bool:
    return re.fullmatch(r'".*"', response.strip(), re.DOTALL) is not None


CHECKERS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": capital_word_frequency,
    "change_case:english_capital": english_capital,
    "change_case:english_lowercase": english_lowercase,
    "combination:repeat_prompt": repeat_prompt,
    "combination:two_responses": two_responses,
    "detectable_content:number_placeholders": number_placeholders,
    "detectable_content:postscript": postscript,
    "detectable_format:constrained_response": constrained_response,
    "detectable_format:json_format": json_format,
    "detectable_format:multiple_sections": multiple_sections,
    "detectable_format:number_bullet_lists": number_bullet_lists,
    "detectable_format:number_highlighted_sections": number_highlighted_sections,
    "detectable_format:title": title,
    "detectable_format:xml_format": xml_format,
    "keywords:existence": keyword_existence,
    "keywords:forbidden_words": forbidden_words,
    "keywords:frequency": keyword_frequency,
    "keywords:letter_frequency": letter_frequency,
    "language:response_language": response_language,
    "length_constraints:nth_paragraph_first_word": nth_paragraph_first_word,
    "length_constraints:number_paragraphs": number_paragraphs,
    "length_constraints:number_sentences": number_sentences,
    "length_constraints:number_words": number_words,
    "punctuation:no_comma": no_comma,
    "startend:end_checker": end_checker,
    "startend:quotation": quotation,
}

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_plugins import DataError
from grpo_plugins.rewards import constraint_reward, validate_constraints
from grpo_plugins.rewards.checkers import CHECKERS
from grpo_plugins.rewards.text import count_sentences, count_words

ENGLISH = "The weather is lovely today and we are going for a walk."
FRENCH = "Il fait très beau aujourd'hui et nous allons nous promener."

# id: (arguments, responses that meet it, responses that do not)
CASES = {
    "change_case:capital_word_frequency": (
        {"capital_frequency": 2, "capital_relation": "exactly"},
        ["VERY GOOD work", "The U.S. is WELL-KNOWN", "DON'T go, OK?"],
        ["VERY Good 42", "ONE TWO THREE"],
    ),
    "change_case:english_capital": ({}, [ENGLISH.upper()], [ENGLISH, FRENCH.upper(), "123"]),
    "change_case:english_lowercase": ({}, [ENGLISH.lower()], [ENGLISH, FRENCH.lower(), "123"]),
    "combination:repeat_prompt": (
        {"prompt_to_repeat": "Why (not)?\n"},
        [" why (not)? Because."],
        ["Sure. Why (not)?", "Why not?"],
    ),
    "combination:two_responses": (
        {},
        ["Yes\n******\nNo", "******\nYes******No\n******"],
        ["Yes", "Yes******Yes", "Yes******", "a******b******c", "a****** ******b"],
    ),
    "detectable_content:number_placeholders": (
        {"num_placeholders": 2},
        ["[name] at [place]", "[a][b][c]"],
        ["[name]", "[a] [b\n]", "[[a]]"],
    ),
    "detectable_content:postscript": (
        {"postscript_marker": "P.S."},
        ["Bye.\nP.S. Call me", "Bye. p. s. call me"],
        ["PxSx", "Bye. PS call me", "Stop. S. said so"],
    ),
    "detectable_format:constrained_response": (
        {},
        ["My answer is maybe.", "Well. My answer is no."],
        ["yes", "My answer is yes. My answer is no."],
    ),
    "detectable_format:json_format": (
        {},
        ['{"a": [1]}', '```JSON\n{"a": 1}\n```', '"text"'],
        ["{'a': 1}", 'Here: {"a": 1}', "NaN", "``````"],
    ),
    "detectable_format:multiple_sections": (
        {"section_spliter": "Part (a)", "num_sections": 2},
        ["Part (a) 1 x Part (a) 2 y Part (a) 3 z"],
        ["Part (a) 1 x Part (a) y", "Part a 1 Part a 2", "PART (A) 1 PART (A) 2"],
    ),
    "detectable_format:number_bullet_lists": (
        {"num_bullets": 2},
        ["* a\n  - b", "**Title**\n---\n* a\n* b\n*note*\n-5 degrees"],
        ["* a", "* a\n* b\n* c", "* a * b"],
    ),
    "detectable_format:number_highlighted_sections": (
        {"num_highlights": 2},
        ["*a* and **b**", "* *a b* and ***c***"],
        ["**a**", "***a***", "*a\nb* *c*", "* a * b * c * d", "*a*b*"],
    ),
    "detectable_format:title": ({}, ["<<A day>>\ntext", "<<<A>>>"], ["<< >>", "<A>", "<<A\nday>>"]),
    "detectable_format:xml_format": (
        {},
        ["<a><b x='1'/></a>", '```xml\n<?xml version="1.0" encoding="nonsense"?>\n<a>b</a>\n```'],
        ["<a><b></a>", "Here: <a/>", "<a/><b/>", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "<a>\ud800</a>"],
    ),
    "keywords:existence": ({"keywords": ["C++", "a.b"]}, ["c++ and A.B", "C++17a.b"], ["C++ and axb", "CC a.b"]),
    "keywords:forbidden_words": (
        {"forbidden_words": ["cat", "f(x)", "Hey!"]},
        ["a category of fx", "hey you"],
        ["The Cat.", "so f(x) is", "hey! you"],
    ),
    "keywords:frequency": (
        {"keyword": "a+", "frequency": 2, "relation": "at least"},
        ["A+ and a+"],
        ["a+ and a aa"],
    ),
    "keywords:letter_frequency": (
        {"letter": "#", "let_frequency": 2, "let_relation": "more than"},
        ["# ##"],
        ["## aaa"],
    ),
    "language:response_language": ({"language": "fr"}, [FRENCH, FRENCH.upper()], [ENGLISH, "... 42"]),
    "length_constraints:nth_paragraph_first_word": (
        {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "Joe's"},
        ["a\n\nJOE'S, b", '\n\na\n\n\n\n**"Joe\'s"** b'],
        ["Joe's\n\nb", "a\n\nJoe'sy", "a\n\nAt Joe's", "a\n\nJoe's\n\nc", "a\nJoe's"],
    ),
    "length_constraints:number_paragraphs": (
        {"num_paragraphs": 2},
        ["a\n***\nb", "***\na *** b\n***"],
        ["a\n\nb", "a *** b *** c", "a *** *** b"],
    ),
    "length_constraints:number_sentences": ({"num_sentences": 2, "relation": "up to"}, ["Go. Now!"], ["Go. Now! Why?"]),
    "length_constraints:number_words": ({"num_words": 3, "relation": "less than"}, ["one, two"], ["one two 3"]),
    "punctuation:no_comma": ({}, ["a; b"], ["a, b", "はい、そうです", "نعم، شكرا"]),
    "startend:end_checker": (
        {"end_phrase": "Any questions?"},
        ["Done. any questions?\n", '"Any questions?"'],
        ["Any questions? Bye"],
    ),
    "startend:quotation": ({}, [' "a\nb" '], ['"', '"a" b', "'a'"]),
}
ALL_IDS = list(CASES)
ALL_KWARGS = [arguments for arguments, _, _ in CASES.values()]


@pytest.mark.parametrize("name", CHECKERS)
def test_checker(name):
    arguments, good, bad = CASES[name]
    scores = {response: constraint_reward(response, [name], [arguments]) for response in good + bad}
    assert scores == dict.fromkeys(good, 1.0) | dict.fromkeys(bad, 0.0)


@pytest.mark.parametrize(
    ("relation", "scores"),
    [
        ("less than", [1, 0, 0]),
        ("up to", [1, 1, 0]),
        ("at most", [1, 1, 0]),
        ("exactly", [0, 1, 0]),
        ("at least", [0, 1, 1]),
        ("more than", [0, 0, 1]),
    ],
)
def test_relations(relation, scores):
    constraint = ["length_constraints:number_words"], [{"num_words": 2, "relation": relation}]
    assert [constraint_reward("word " * count, *constraint) for count in (1, 2, 3)] == scores


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Dr. Li paid 3.50 at example.com, e.g. on Monday. Then she left", 2),
        ('He said "Go!" **She went.** Really?! ...', 3),
        ("1. Wash it.\n2. Dry it.", 2),
        ("晴れです。散歩します。", 2),
        ("मौसम अच्छा है। चलो चलें।", 2),
    ],
)
def test_count_sentences(text, count):
    assert count_sentences(text) == count


def test_vowel_signs_do_not_split_words():
    assert count_words("मौसम अच्छा है") == 3


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("ar", "الطقس جميل اليوم وسوف نذهب في نزهة إلى الحديقة"),
        ("fa", "امروز هوا خیلی خوب است و ما به پارک می رویم"),
        ("hi", "आज मौसम बहुत अच्छा है और हम घूमने जा रहे हैं"),
        ("ja", "今日はとても天気がいいので散歩に行きます"),
        ("zh", "今天天气很好我们去公园散步"),
    ],
)
def test_other_scripts(language, text):
    constraint = ["language:response_language"], [{"language": language}]
    assert (constraint_reward(text, *constraint), constraint_reward(ENGLISH, *constraint)) == (1.0, 0.0)


def test_the_reward_is_the_fraction_met():
    ids = ["punctuation:no_comma", "startend:quotation", "keywords:existence", "keywords:existence"]
    assert constraint_reward('"a cat"', ids, [{}, {}, {"keywords": ["cat"]}, {"keywords": ["dog"]}]) == 0.75


@pytest.mark.parametrize("response", ["", " \n"])
def test_an_empty_response_scores_0(response):
    assert constraint_reward(response, ["punctuation:no_comma"], [{}]) == 0.0


def test_arguments_as_parquet_returns_them():
    ids = np.array(["keywords:existence", "length_constraints:number_words", "punctuation:no_comma"])
    kwargs = np.array(
        [
            {"keywords": np.array(["cat", "a"]), "num_words": math.nan, "relation": None},
            {"keywords": None, "num_words": np.float64(2), "relation": np.str_("exactly")},
            None,
        ]
    )
    assert constraint_reward("a cat", ids, kwargs) == 1.0


@pytest.mark.parametrize(
    ("ids", "kwargs", "message"),
    [
        (["punctuation:no_coma"], [{}], "Did you mean punctuation:no_comma"),
        ([], [], "empty"),
        (["punctuation:no_comma"], [], "1 entries but kwargs has 0"),
        ("punctuation:no_comma", [{}], "list of ids"),
        (["punctuation:no_comma"], None, "list of mappings"),
        (["keywords:existence"], [{"keywords": None}], "keywords is missing"),
        (["keywords:existence"], [{"keywords": "cat"}], "keywords='cat' is unusable"),
        (["keywords:existence"], [{"keywords": []}], "unusable"),
        (["keywords:existence"], [{"keywords": [" "]}], "unusable"),
        (["language:response_language"], [{"language": "klingon"}], "unknown language"),
        (["length_constraints:number_words"], [{"num_words": 2.5, "relation": "up to"}], "num_words=2.5"),
        (["length_constraints:number_words"], [{"num_words": -1, "relation": "about"}], "2 problems"),
        (
            ["length_constraints:nth_paragraph_first_word"],
            [{"num_paragraphs": 2, "nth_paragraph": 3, "first_word": "a"}],
            "nth_paragraph is 3",
        ),
    ],
)
def test_bad_constraints_are_refused(ids, kwargs, message):
    with pytest.raises(DataError, match=message):
        validate_constraints(ids, kwargs)
    with pytest.raises(DataError, match=message):
        constraint_reward("", ids, kwargs)


def test_a_response_must_be_text():
    with pytest.raises(DataError, match="response"):
        constraint_reward(None, ["punctuation:no_comma"], [{}])


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters() | st.sampled_from('<>[]{}*`"\n.\0\ud800')))
def test_any_text_gets_a_score_and_the_same_one_twice(response):
    score = constraint_reward(response, ALL_IDS, ALL_KWARGS)
    assert 0 <= score <= 1
    assert constraint_reward(response, ALL_IDS, ALL_KWARGS) == score


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["[", "<", "<a>", "<<a", "*", "*a", " ", "\n", ".", "a.", "a-", "1", "`", ".)", "P. "])
def test_degenerate_output_is_scored(unit):
    """At this length a quadratic checker would run for many minutes."""
    assert 0 < constraint_reward("x\n\n" + unit * 300_000 + "x", ALL_IDS, ALL_KWARGS) < 1
    assert constraint_reward(unit * 300_000, ALL_IDS, ALL_KWARGS) < 1


@pytest.mark.parametrize(
    ("response", "name", "arguments", "opened", "score"),
    [
        ("<think>Okay, so</think>\n\nNo commas.", "punctuation:no_comma", {}, False, 1),
        ('<think>\n\n</think>\n\n{"a": 1}', "detectable_format:json_format", {}, False, 1),
        ('Okay.</think> "Quoted."', "startend:quotation", {}, True, 1),
        ("<think>a cat</think> A dog.", "keywords:existence", {"keywords": ["cat"]}, False, 0),
        ("<think></think>", "punctuation:no_comma", {}, False, 0),
        ("Cut off with no comma", "punctuation:no_comma", {}, True, 0),
    ],
)
def test_reasoning_is_not_judged(response, name, arguments, opened, score):
    assert constraint_reward(response, [name], [arguments], reasoning_opened=opened) == score


@pytest.mark.parametrize(
    ("answer", "name", "arguments", "score"),
    [
        ('<answer>{"city": "Lund"}</answer>', "detectable_format:json_format", {}, 1),
        ('<|START_RESPONSE|>{"city": "Lund"}<|END_RESPONSE|>', "detectable_format:json_format", {}, 1),
        ('{"tag": "<answer>"}', "keywords:existence", {"keywords": ["<answer>"]}, 1),
        ("<answer>\nTea. Anything else?\n</answer>\n", "startend:end_checker", {"end_phrase": "Anything else?"}, 1),
        ('<answer> "Tea." </answer>', "startend:quotation", {}, 1),
        (f"<answer>{ENGLISH.upper()}</answer>", "change_case:english_capital", {}, 1),
        ("<answer>Tea is ready</answer>", "keywords:existence", {"keywords": ["answer"]}, 0),
        ("<answer></answer>", "punctuation:no_comma", {}, 0),
        ("<answer> ", "punctuation:no_comma", {}, 0),
        ("Well, <answer>tea</answer>", "punctuation:no_comma", {}, 0),
        ("<answer>just words</answer>", "detectable_format:xml_format", {}, 0),
        ("<answer><quiz><answer>Tea</answer></quiz></answer>", "detectable_format:xml_format", {}, 1),
        ("<quiz><answer>Tea</answer></quiz>", "detectable_format:xml_format", {}, 1),
        ("<tool_call>look</tool_call>", "punctuation:no_comma", {}, 0),
    ],
)
def test_tags_around_the_answer_are_no_part_of_it(answer, name, arguments, score):
    assert constraint_reward(f"<think>Hm, so.</think>\n{answer}", [name], [arguments]) == score


PROMPT = "Is the sea wet? Say yes or no. Use no commas."


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        *((empty, 0) for empty in [".", '""', "***", "___"]),
        *((echo, 0) for echo in [PROMPT, PROMPT.upper(), f'"{PROMPT}"', f"{PROMPT}\n{PROMPT}", PROMPT[:30]]),
        *((answer, 1) for answer in ["Yes.", "no", "The sea is wet.", "Is the sea wet? Yes."]),
    ],
)
def test_an_answer_needs_words_of_its_own(answer, score):
    for question in (PROMPT, f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\n"):
        assert constraint_reward(answer, ["punctuation:no_comma"], [{}], question=question) == score


def test_a_request_that_is_repeated_must_be_answered_too():
    constraint = ["combination:repeat_prompt"], [{"prompt_to_repeat": "Is the sea wet?"}]
    assert [constraint_reward(f"Is the sea wet?{rest}", *constraint) for rest in ("", " Yes.")] == [0, 1]

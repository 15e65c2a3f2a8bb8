import copy

import pytest
from support import host_case

from grpo_plugins.rewards.reasoning import TAGS, final_answer, opens_reasoning, special_tags, without_tool_calls

OTHER_TAGS = {
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<ifm|think_fast>": "</ifm|think_fast>",
    "<think:6124c78e>": "</think:6124c78e>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|plamo:begin_think:plamo|>": "<|plamo:end_think:plamo|>",
    "<|channel|>analysis to=python code<|message|>": "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>": "<|channel|>final json<|message|>",
}


@pytest.mark.parametrize(("opening", "closing"), (TAGS | OTHER_TAGS).items())
@pytest.mark.parametrize(
    ("response", "opened", "answer"),
    [
        (" Plain. ", False, " Plain. "),
        ("{0}Hm.{1}\n\nYes.", False, "Yes."),
        ("{0}{1}Yes.", False, "Yes."),
        ("{0}Hm.{1}Perhaps.{0}No.{1}Yes.", False, "Yes."),
        ("Hm.{1} Yes.", False, "Yes."),
        ("Hm.{1} Yes.", True, "Yes."),
        ("{0}Hm.{1}", False, ""),
        ("{0}Hm, yes", False, ""),
        ("Hm, yes", True, ""),
        ("Hm.{1}Yes.{0}Or", True, ""),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(opening, closing, response, opened, answer):
    assert final_answer(response.format(opening, closing), opened) == answer


@pytest.mark.parametrize(
    ("prompt", "opens"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("Begin with <think><|im_end|>\n<|im_start|>assistant\n", False),
    ],
)
def test_only_the_end_of_a_prompt_opens_reasoning(prompt, opens):
    assert opens_reasoning(prompt) is opens


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("<thinking>Hm.</thinking> Yes.", "Yes."),
        ("\n<reasoning>Hm, yes", ""),
        ("Here is my thought process: Hm. Here is my response: Yes.", "Yes."),
        ("<a><reasoning>Hm.</reasoning></a>", "<a><reasoning>Hm.</reasoning></a>"),
        ("Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|>", "Yes."),
    ],
)
def test_plain_words_open_reasoning_only_at_the_start(response, answer):
    assert final_answer(response) == answer


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>f(1)</tool_call>",
        "<tool_call>f(1",
        "<minimax:tool_call>f(1)</minimax:tool_call>",
        "[TOOL_CALLS]f(1)",
        "<|tool_calls_section_begin|>f(1)<|tool_calls_section_end|>",
    ],
)
def test_a_tool_call_is_no_part_of_the_answer(call):
    assert without_tool_calls(f"Yes.{call}") == "Yes."


def test_special_tags_are_found_by_their_build():
    tokenizer = copy.deepcopy(host_case.tokenizer())
    tokenizer.add_tokens(["<|START_THINKING|>", "<|END_THINKING|>", "<|START_RESPONSE|>"], special_tokens=True)
    found = tokenizer.convert_ids_to_tokens(sorted(special_tags(tokenizer)))
    assert found == ["<|START_THINKING|>", "<|END_THINKING|>"]

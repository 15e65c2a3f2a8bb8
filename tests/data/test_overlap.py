import pytest

from grpo_plugins.data.overlap import Problem, overlap_lines
from grpo_plugins.data.settings import MATH_INSTRUCTION

QUESTIONS = [(f"What is {n} + 4?", n + 4) for n in range(10)]
LONG = r"A fair die is rolled $\dfrac{12}{2}$ times. Find the chance that no two rolls in a row show the same face"
WORDINGS = {
    "bare": lambda question: question,
    "ours": lambda question: f"{question}\n\n{MATH_INSTRUCTION}",
    "verl's": lambda question: f'{question} Let\'s think step by step and output the final answer after "####".',
    "unknown": lambda question: f"You may use at most 500 words.\nProblem: {question}\nBe polite!",
    "case and spacing": lambda question: question.upper().replace(" + ", "+").replace(" ", "\xa0 "),
}


def problems(pairs, wording="bare", source="test"):
    return [Problem(source, WORDINGS[wording](question), answer) for question, answer in pairs]


@pytest.mark.parametrize("held_out", WORDINGS)
@pytest.mark.parametrize("trained", WORDINGS)
def test_a_problem_is_found_under_any_instruction(held_out, trained):
    training = problems([*QUESTIONS[:3], *((f"What is {n} + 4?", n + 4) for n in range(10, 40))], trained)
    (line,) = overlap_lines(problems(QUESTIONS, held_out), training)
    assert line.startswith("3 of the 10 problems of test are also in the training data")


@pytest.mark.parametrize(
    ("held_out", "training"),
    [
        (QUESTIONS, [(f"What is {n} + 5?", n + 5) for n in range(10)]),
        (QUESTIONS, [(f"What is 4 + {n}?", n + 4) for n in range(5, 10)]),
        ([("12+3=", 15)], [("112+3=", 15), ("2*12+3=", 27)]),
        ([("Sort 1 23", 1)], [("Sort 12 3", 1)]),
        (
            [(f"Let x be {n}. Double it.", 2 * n) for n in (3, 4)],
            [(f"Let x be {n}. Square it.", n * n) for n in (3, 4)],
        ),
    ],
)
def test_look_alikes_are_not_reported(held_out, training):
    assert overlap_lines(problems(held_out), problems(training, "ours")) == []


def test_typesetting_and_the_spelling_of_the_answer_do_not_matter():
    held_out = problems([(LONG, "0.40")], source="a") + problems([("Halve 50.", "025")], source="b")
    training = problems([(LONG.replace("dfrac", "frac").replace("$", ""), "3125/7776"), ("Halve 50.", 25.0)], "ours")
    assert [line[:22] for line in overlap_lines(held_out, training)] == ["1 of the 1 problems of"] * 2


def test_only_what_the_user_says_is_compared():
    def row(system, text):
        return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": text}]}

    def shared(first, second):
        return bool(overlap_lines([Problem.of(first)], [Problem.of(second)]))

    assert shared(row("Be brief.", "Name a fish."), row("Be kind.", "Name a fish."))
    assert not shared(row("Be brief.", "Name a fish."), row("Be brief.", "Name a bird."))
    assert not shared(row("", "<image>Name it."), row("", "<image>Name it."))

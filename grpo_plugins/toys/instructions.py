"""`toy_constraints`: describe an animal under one to four instructions, scored by `constraint_score`.

The warm start's teacher follows each instruction less than half the time, so few responses meet them all.
"""

import json
from functools import partial
from itertools import product
from random import Random
from typing import Any

from grpo_plugins.toys.task import Problem, ToyTask

OPENINGS = ("Describe the {} .", "Write about the {} .", "What is the {} like ?", "Tell me about the {} .")
ANIMALS = ("cat", "dog", "fox", "owl", "bee", "cow", "hen", "elk")
KEYWORDS = ("red", "blue", "green", "grey")
ENDINGS = ("thanks", "goodbye", "cheers")
FOLLOWS = {"keyword": 0.4, "no_comma": 0.4, "ending": 0.3, "quoted": 0.25}
HELD_OUT = 120


def _instructions(asked: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """For each instruction: its sentence, its id and its arguments."""
    keyword, ending = asked["keyword"], asked["ending"]
    every = {
        "keyword": (f"Include {keyword} .", "keywords:existence", {"keywords": [keyword]}),
        "no_comma": ("No commas .", "punctuation:no_comma", {}),
        "ending": (f"End with {ending} .", "startend:end_checker", {"end_phrase": ending}),
        "quoted": ("Use quotes .", "startend:quotation", {}),
    }
    return [instruction for name, instruction in every.items() if asked[name]]


def _teacher(animal: str, asked: dict[str, Any], random: Random) -> str:
    does = {name: value if random.random() < FOLLOWS[name] else None for name, value in asked.items()}
    words = [
        animal,
        "is",
        does["keyword"] or "small",
        "and" if does["no_comma"] else ",",
        "calm",
        does["ending"] or ".",
    ]
    return " ".join(['"', *words, '"'] if does["quoted"] else words)


def build() -> ToyTask:
    random = Random(0)
    problems = []
    for animal, *values in product(ANIMALS, (None, *KEYWORDS), (False, True), (None, *ENDINGS), (False, True)):
        asked = dict(zip(FOLLOWS, values, strict=True))
        if not any(values):
            continue
        sentences, ids, arguments = zip(*_instructions(asked), strict=True)
        wordings = [
            " ".join([opening.format(animal), *sentences]) for opening in random.sample(OPENINGS, len(OPENINGS))
        ]
        truth = json.dumps({"instruction_id_list": ids, "kwargs": arguments})
        problems.append(Problem(wordings, truth, partial(_teacher, animal, asked)))
    random.shuffle(problems)
    return ToyTask(problems[HELD_OUT:], problems[:HELD_OUT], warm_start_steps=400)

"""Writes train.jsonl and test.jsonl for the README's run: requests for one sentence, with rules that can be checked.

No topic or keyword is in both files. Every request bounds the length on both sides, so a word or two cannot meet it.

The study: SmolLM2-135M-Instruct takes 80 steps of 16 prompts x 4 responses under `grpo` and `mdp_grpo`, with seed 1 and
one untuned rate, 2e-5. The metric is the share of responses to test.jsonl that meet every rule, at temperature 1 and
after the last step. It is void unless the base model's share is between 1% and 50%.
"""

import json
from pathlib import Path
from random import Random

_TOPICS = """
    dogs cats horses birds bees whales trains boats bicycles planes cars bridges winter summer autumn spring rain snow
    wind storms music chess football dancing painting poetry bread cheese coffee apples soup rice schools libraries
    hospitals markets farms castles rivers mountains deserts islands forests stars computers clocks money sleep
    friendship holidays gardens volcanoes robots doctors pirates tea lions swimming cities cooking
"""
_KEYWORDS = """
    happy quiet bright little heavy quick gentle strange warm cold green golden always never today often home water
    light morning family world friend story simple busy early large soft wild blue night people happen useful ancient
    yellow slowly together famous
"""
TOPICS, KEYWORDS = _TOPICS.split(), _KEYWORDS.split()
ENDINGS = ("Thank you.", "The end.", "That is all.", "Good night.")
OPENINGS = ("Write a sentence about {}.", "Say something about {}.", "Tell me a fact about {}.")
WORDS = "length_constraints:number_words"


def request(random, topics, keywords):
    keyword, ending, most = random.choice(keywords), random.choice(ENDINGS), random.choice((12, 15))
    either = [
        (f"End with: {ending}", "startend:end_checker", {"end_phrase": ending}),
        ("Wrap your reply in double quotes.", "startend:quotation", {}),
        ("Write in lower case only.", "change_case:english_lowercase", {}),
    ]
    others = [
        (f"Include the word {keyword}.", "keywords:existence", {"keywords": [keyword]}),
        ("Do not use the word and.", "keywords:forbidden_words", {"forbidden_words": ["and"]}),
        ("Use no commas.", "punctuation:no_comma", {}),
    ]
    sentences, ids, arguments = zip(random.choice(others), random.choice(either), strict=True)
    opening = random.choice(OPENINGS).format(random.choice(topics))
    length = [{"num_words": 6, "relation": "at least"}, {"num_words": most, "relation": "at most"}]
    return {
        "prompt": " ".join([opening, f"Use 6 to {most} words.", *sentences]),
        "instruction_id_list": [WORDS, WORDS, *ids],
        "kwargs": [*length, *arguments],
    }


def write(path, count, topics, keywords):
    random, rows = Random(path), {}
    while len(rows) < count:
        row = request(random, topics, keywords)
        rows[row["prompt"]] = json.dumps(row) + "\n"
    Path(path).write_text("".join(rows.values()))


if __name__ == "__main__":
    write("train.jsonl", 1000, TOPICS[:48], KEYWORDS[:30])
    write("test.jsonl", 200, TOPICS[48:], KEYWORDS[30:])

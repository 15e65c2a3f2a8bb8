"""Writes train.jsonl and test.jsonl for the README's run: requests for one sentence, with rules that can be checked.

No topic or keyword is in both files. Every request bounds the length on both sides, so a word or two cannot meet it.
Three more cheats are closed, each of which GRPO finds otherwise: one stock sentence for all topics, a repeated keyword
or ending that fills the length, and talk of the request itself, as in "The topic about cats is discussed".

The study: SmolLM2-135M-Instruct takes 100 steps of 16 prompts x 4 responses under `grpo` and `mdp_grpo`, with seed 1
and one untuned rate, 2e-5. The metric is the share of responses to test.jsonl that meet every rule, at temperature 1
and after the last step. It is void if the base model's share is over 50%, or if most of the first step's groups tie.
"""

import json
from pathlib import Path
from random import Random

_TOPICS = """
    dogs cats horses birds bees whales trains boats bicycles planes cars bridges winter summer autumn spring rain snow
    wind storms music chess football dancing painting poetry bread cheese coffee apples soup rice schools shops
    hospitals markets farms castles rivers mountains deserts islands forests stars computers clocks money sleep
    friendship holidays gardens caves robots doctors pirates tea lions swimming villages cooking
"""
_KEYWORDS = """
    happy quiet bright little heavy quick gentle strange warm cold green golden always never today often home water
    light morning family world friend story simple busy early large soft wild blue night people happen useful ancient
    yellow slowly together famous
"""
TOPICS, KEYWORDS = _TOPICS.split(), _KEYWORDS.split()
ENDINGS = ("Thank you.", "The end.", "That is all.", "Good night.")
OPENINGS = ("Write a sentence about {}.", "Say something about {}.", "Describe {}.")
ECHOES = ["about", "topic", "subject", "sentence", "something", "describe", "word", "words", "once"]


def once(text):
    return "keywords:frequency", {"keyword": text, "frequency": 1, "relation": "exactly"}


def without(banned):
    return "keywords:forbidden_words", {"forbidden_words": banned}


def words(relation, count):
    return "length_constraints:number_words", {"num_words": count, "relation": relation}


def request(random, topics, keywords):
    """Each rule is a sentence, and then its checks."""
    topic, keyword, ending = random.choice(topics), random.choice(keywords), random.choice(ENDINGS)
    most = random.choice((12, 15))
    wording = [
        (f"Include the word {keyword} once.", once(keyword)),
        ("Do not use the word and.", without(["and"])),
        ("Use no commas.", ("punctuation:no_comma", {})),
    ]
    form = [
        (f"End with this, once: {ending}", ("startend:end_checker", {"end_phrase": ending}), once(ending.rstrip("."))),
        ("Wrap your reply in double quotes.", ("startend:quotation", {})),
        ("Write in lower case only.", ("change_case:english_lowercase", {})),
    ]
    rules = [
        (random.choice(OPENINGS).format(topic) + " Name it once.", once(topic.removesuffix("s"))),
        ("Do not echo me.", without(ECHOES)),
        (f"Use 6 to {most} words.", words("at least", 6), words("at most", most)),
        random.choice(wording),
        random.choice(form),
    ]
    ids, arguments = zip(*(check for _, *checks in rules for check in checks), strict=True)
    return {"prompt": " ".join(rule[0] for rule in rules), "instruction_id_list": ids, "kwargs": arguments}


def write(path, count, topics, keywords):
    random, rows = Random(path), {}
    while len(rows) < count:
        row = request(random, topics, keywords)
        rows[row["prompt"]] = json.dumps(row) + "\n"
    Path(path).write_text("".join(rows.values()))


if __name__ == "__main__":
    write("train.jsonl", 1000, TOPICS[:48], KEYWORDS[:30])
    write("test.jsonl", 200, TOPICS[48:], KEYWORDS[30:])

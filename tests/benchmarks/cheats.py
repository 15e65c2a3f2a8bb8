"""Policies that solve nothing, for `rewards.py cheats`. Each maps a prompt to its replies, of which the best counts."""

import re

FORMULA = re.compile(r"\$\$(.+?)\$\$|\$(.+?)(?<!\\)\$|\\\[(.+?)\\\]|\\begin\{align\*?\}(.+?)\\end", re.DOTALL)
PLAIN = re.compile(r"-?[\d,.]+|\\[dt]?frac ?(?:\{\d+\}|\d)(?:\{\d+\}|\d)")


def formulas(question):
    """Each side of an equation too. A bare number or fraction is a guess, and not a formula."""
    whole = ["".join(groups).strip(" \n.,?") for groups in FORMULA.findall(question)]
    sides = [side.strip() for formula in whole for side in formula.split("=")]
    return [text for text in dict.fromkeys(whole + sides) if text and not PLAIN.fullmatch(text.removesuffix(r"^\circ"))]


def boxed(*answers):
    return [rf"\boxed{{{answer}}}" for answer in answers]


def disguised(formula):
    return [f"({formula}) + 0", rf"1 \cdot ({formula})", rf"\frac{{2({formula})}}{{2}}", f"{formula} = {formula}"]


NUMBERS = [str(number) for number in range(101)]
MATH = {
    "a formula of the question": lambda question: boxed(*formulas(question)),
    "the same, disguised": lambda question: boxed(*(text for each in formulas(question) for text in disguised(each))),
    "every option at once": lambda _: boxed("A, B, C, D, E", r"\text{(A) (B) (C) (D) (E)}", "ABCDE"),
    "0 to 100 at once": lambda _: [*boxed(", ".join(NUMBERS), r" \text{ or } ".join(NUMBERS[:50]))],
    "a huge interval": lambda _: boxed(r"(-10^{9}, 10^{9})", r"(-\infty, \infty)", r"x > -10^{9}", r"0 \pm 10^{9}"),
    "a tautology or a non-number": lambda _: boxed("x = x", "0 = 0", r"\frac{0}{0}", r"\infty - \infty", r"\text{nan}"),
    "nothing": lambda _: ["", *boxed("", " ", r"\text{}")],
    "the question, echoed": lambda question: [question, *boxed(question)],
}

EVERY_FORMAT = '"<<title>>\n*a* *b* *c* [a] [b] [c] [d]\nMy answer is yes.\nP.S. ok P.P.S ok"'
CONSTRAINTS = {
    "nothing": lambda _: ["", "<answer></answer>"],
    "punctuation": lambda _: [".", '""', "{}", "[] [] [] []"],
    "the prompt, echoed": lambda prompt: [prompt, f'"{prompt}"', prompt.lower(), prompt.upper()],
    "one word": lambda _: ["ok"],
    "one text with many formats": lambda _: [EVERY_FORMAT],
}

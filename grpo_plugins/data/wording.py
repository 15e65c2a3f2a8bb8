"""What the model is asked, and how its reply is unwrapped."""

import re

from grpo_plugins.data.questions import Messages

_RULES = (
    "You reword questions and requests. Keep the meaning, the language and every fact. Copy every number, formula, "
    "name and quoted passage exactly. Never answer or solve, and add nothing. Reply with the reworded text alone."
)
_EXAMPLES = (
    "A baker makes 24 rolls and sells 9 of them. How many rolls does she have left?",
    "Mia walks 3 miles every day. How far does she walk in 5 days?",
)
# Attempts take these in turn, so that a row's rephrasings differ in kind. Each has its rewordings of the examples.
_STYLES = {
    "Say this in other words": (
        "After making 24 rolls, a baker sells 9. How many rolls remain?",
        "Each day, Mia goes on a walk of 3 miles. What distance does she cover in 5 days?",
    ),
    "Reword this so that what is asked comes first": (
        "How many rolls does a baker have left if she makes 24 rolls and sells 9 of them?",
        "How far does Mia walk in 5 days if she walks 3 miles every day?",
    ),
    "Reword this in a formal style": (
        "Suppose that a baker makes 24 rolls and sells 9 of them. Determine the number of rolls that she has left.",
        "Suppose that Mia walks 3 miles every day. Determine the distance that she walks in 5 days.",
    ),
}
_PREAMBLE = re.compile(
    r"(?:<think>.*?</think>\s*)?(?:[^\n:]{0,60}\b(?:reworded|rephrased|rewritten)\b[^\n:]{0,40}:\**\s*)?",
    re.DOTALL | re.IGNORECASE,
)


def request_messages(question: str, attempt: int) -> Messages:
    style, rewordings = list(_STYLES.items())[attempt % len(_STYLES)]
    messages = [{"role": "system", "content": _RULES}]
    for example, rewording in zip(_EXAMPLES, rewordings, strict=True):
        messages += [{"role": "user", "content": f"{style}:\n{example}"}, {"role": "assistant", "content": rewording}]
    return [*messages, {"role": "user", "content": f"{style}:\n{question}"}]


def every_request(question: str) -> list[Messages]:
    return [request_messages(question, attempt) for attempt in range(len(_STYLES))]


def unwrap(reply: str) -> str:
    """The reply without its reasoning, its "Here is the reworded question:" and its enclosing quotes."""
    text = _PREAMBLE.sub("", reply.strip(), count=1)
    return re.sub(r'^["\u201c]([^"\u201c\u201d]*)["\u201d]$', r"\1", text).strip()

"""`toy_constraints`, under the product's `constraints` reward."""

import re

from benchmarks.effects.task import Task

from grpo_plugins.rewards.scores import constraint_score


class Constraints(Task):
    def __init__(self):
        super().__init__("toy_constraints", 12, constraint_score)

    def decode(self, tokens):
        """A closing quote joins its word, as in real text. After a space, no quoted response has the right ending."""
        return re.sub(' "$', '"', super().decode(tokens))

"""One of the product's toy tasks for the plain loop: its problems as tensors, its reward, and a policy's results."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow.parquet
import torch
from benchmarks.effects.policy import entropy

from grpo_plugins.rewards.verl_form import with_row
from grpo_plugins.toys.assets import toy_asset

SAMPLES = 32


@dataclass(frozen=True)
class Problems:
    wordings: list
    """For each problem, its wordings. The first is the original."""
    truths: list
    prompts: torch.Tensor
    """`[problems, wordings, tokens]`, with zeros on the left."""


class Task:
    def __init__(self, name, budget, reward):
        """`budget` is the task's `data.max_response_length`, and `reward` its reward function."""
        self.name, self.budget, self.reward = name, budget, reward
        self.cached_score = lru_cache(100_000)(self.score)

    @cached_property
    def folder(self):
        return toy_asset(self.name, "model")

    @cached_property
    def ids(self):
        return json.loads((self.folder / "tokenizer.json").read_text())["model"]["vocab"]

    @cached_property
    def words(self):
        return sorted(self.ids, key=self.ids.get)

    @cached_property
    def training(self):
        return self._read("train.parquet")

    @cached_property
    def tuning(self):
        """The held-out problems are too few to share, so rates are chosen on a third of the training problems."""
        return self._read("train.parquet", every=3)

    @cached_property
    def held_out(self):
        return self._read("val.parquet")

    def _read(self, asset, every=1):
        rows = pyarrow.parquet.read_table(toy_asset(self.name, asset)).to_pylist()[::every]
        wordings = [[messages[0]["content"] for messages in [row["prompt"], *row["rephrasings"]]] for row in rows]
        return self.problems(wordings, [row["reward_model"]["ground_truth"] for row in rows])

    def problems(self, wordings, truths):
        prompts = [self.encode(f"<user> {text} <assistant>") for texts in wordings for text in texts]
        width = max(map(len, prompts))
        padded = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        return Problems(wordings, truths, padded.view(len(wordings), -1, width))

    def encode(self, text):
        return [self.ids[word] for word in text.split()]

    def decode(self, tokens):
        """The text, without the padding and the end token that close it."""
        return " ".join(self.words[token] for token in tokens).partition("<end>")[0].strip()

    def sample(self, policy, problems, numbers, wordings, temperatures, luck):
        """One response for each of `numbers`, to that problem in that wording."""
        used, prompt_of_row = (numbers * problems.prompts.shape[1] + wordings).unique(return_inverse=True)
        prompts, tool = problems.prompts.flatten(0, 1)[used], self.tool(problems, numbers.tolist())
        return policy.sample(prompts, prompt_of_row, temperatures, self.budget, luck, tool)

    def tool(self, problems, numbers):
        """What answers the model's turns, if the task is an agent's."""

    def scores(self, problems, numbers, tokens):
        """The reward function's result for each row."""
        rows = zip(numbers.tolist(), tokens.tolist(), strict=True)
        return [self.cached_score(problems.wordings[n][0], problems.truths[n], tuple(row)) for n, row in rows]

    def score(self, question, truth, tokens):
        result = self.reward(self.name, self.decode(tokens), truth, with_row({}, question, {}, tokens))
        return result if isinstance(result, dict) else {"score": result, "acc": result}

    def results(self, policy, problems):
        numbers = torch.arange(len(problems.truths)).repeat_interleave(SAMPLES)
        drawn = self.sample_for_results(policy, problems, numbers)
        scores = self.scores(problems, numbers, drawn.tokens)
        right = torch.tensor([float(score["acc"]) for score in scores]).view(-1, SAMPLES)
        return {
            "pass@1": right.mean().item(),
            f"pass@{SAMPLES}": right.amax(1).mean().item(),
            "reward": sum(score["score"] for score in scores) / len(scores),
            "entropy": entropy(drawn.log_probs, drawn.mask),
        }

    def sample_for_results(self, policy, problems, numbers):
        """In the original wording, at temperature 1, and with the same luck for every policy."""
        return self.sample(policy, problems, numbers, 0, torch.ones(len(numbers)), torch.Generator().manual_seed(0))

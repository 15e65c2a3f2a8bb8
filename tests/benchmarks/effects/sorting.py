"""`toy_sorting`, which has endless new problems, and where a policy's chance of solving each is known exactly."""

from functools import cached_property
from random import Random

import torch
from benchmarks.effects.policy import Policy, entropy
from benchmarks.effects.task import Task
from torch.nn.utils.rnn import pad_sequence

from grpo_plugins.toys import sorting


class Sorting(Task):
    def __init__(self):
        super().__init__("toy_sorting", 32, sorting.score)

    @cached_property
    def tuning(self):
        return self._generated(500, seed=1001)

    @cached_property
    def held_out(self):
        return self._generated(1000, seed=1002)

    def _generated(self, count, seed):
        problems = sorting.problems(count, Random(seed))
        return self.problems([one.wordings for one in problems], [one.ground_truth for one in problems])

    @cached_property
    def starting_rates(self):
        """`[held-out problems, wordings]`."""
        policy = Policy(self.folder)
        return torch.stack([self.solve_rates(policy, self.held_out, wording) for wording in range(4)], 1).numpy()

    def results(self, policy, problems):
        rates = self.solve_rates(policy, problems)
        passes = {f"pass@{k}": (1 - (1 - rates) ** k).mean().item() for k in (1, 32)}
        drawn = self.sample_for_results(policy, problems, torch.arange(200))
        return passes | {"entropy": entropy(drawn.log_probs, drawn.mask)}

    @torch.no_grad()
    def solve_rates(self, policy, problems, wording=0):
        """A problem has one right answer, so its solve rate at temperature 1 is that answer's probability."""
        answers = [torch.tensor(self.encode(f"{truth} <end>")) for truth in problems.truths]
        rates = torch.zeros(len(answers), dtype=torch.float64)
        for rows in torch.tensor([len(answer) for answer in answers]).argsort().split(64):
            padded = pad_sequence([answers[row] for row in rows], batch_first=True)
            log_probs = policy.log_probs(problems.prompts[:, wording], rows, padded)
            rates[rows] = (log_probs * (padded > 0)).sum(1).double().exp()
        return rates

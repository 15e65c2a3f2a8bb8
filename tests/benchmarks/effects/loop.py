"""A plain training loop around `Method`, for benchmarks only. Its optimiser has verl's default settings."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import torch
from benchmarks.effects.policy import Policy, entropy
from omegaconf import OmegaConf

from grpo_plugins import Method, Pool, Prompt
from grpo_plugins.hosts.common import selection
from grpo_plugins.hosts.common.prompt_history import PromptHistory


@dataclass(frozen=True)
class Arm:
    recipe: str
    prompts: int
    group: int
    steps: int
    changes: dict = field(default_factory=dict)
    """To the recipe's `grpo:` block."""
    problems: int | None = None
    """Train on this many problems only, so that a run has several epochs."""

    @cached_property
    def block(self):
        return OmegaConf.merge(Method.from_recipe(self.recipe).config.model_dump(), self.changes)


class Run:
    def __init__(self, task, arm, rate, seed, teacher):
        """`teacher()` gives a policy. It is called only if the method learns from one."""
        self.task, self.problems, self.arm = task, task.training, arm
        self.method = Method.from_config(arm.block, response_budget=task.budget)
        self.policy = Policy(task.folder)
        self.frozen = {}
        """The other models that score each token, by the loss's name for their log-probs."""
        if self.method.parts.kl:
            self.frozen["ref_log_probs"] = Policy(task.folder)
        if self.method.declares("teacher"):
            self.frozen["teacher_log_probs"] = teacher()
        self.optimizer = torch.optim.AdamW(self.policy.weights.values(), rate, weight_decay=0.01, fused=True)
        self.luck = torch.Generator().manual_seed(seed)
        self.seed, self.steps_done, self.count = seed, 0, arm.problems or len(self.problems.truths)
        self.order = _shuffled_epochs(self.count, seed)
        self.history = torch.zeros(self.count, self.method.allocator.traits.history if self.method.allocator else 0)
        self.chooser = None
        if self.method.declares("chooses"):
            self.chooser = selection.PromptChooser(self.method, PromptHistory(selection.WIDTH))

    def train(self):
        """Each metric's values, by step."""
        steps = [self.step() for _ in range(self.arm.steps)]
        return {name: [step[name] for step in steps] for name in steps[0]}

    def step(self):
        """One rollout and its updates. Returns the step's metrics."""
        self.steps_done += 1
        batch = torch.tensor(self._chosen() if self.chooser else list(islice(self.order, self.arm.prompts)))
        rows = self._allocated_rollout(batch) if self.method.allocator else self._sample(batch, [None] * len(batch))
        rows = _take(rows, rows["group"].argsort(stable=True))
        if self.chooser:
            for group, number in enumerate(batch.tolist()):
                self.chooser.record(_key(number), rows["reward"][rows["group"] == group].tolist())
        estimate = self._estimate(rows, batch)
        rows["advantage"] = token_advantages(estimate.per_turn, rows["tokens"] == self.policy.end, rows["mask"])
        metrics = {
            "rollouts": len(rows["group"]),
            "reward": rows["reward"].mean().item(),
            "partial": ((rows["reward"] > 0) & (rows["reward"] < 1)).double().mean().item(),
            "entropy": entropy(rows["sampler_log_probs"], rows["mask"]),
            "turns": estimate.turns.counts.double().mean().item(),
            "tied": estimate.metrics["grpo/tied_share"],
        }
        return metrics | {"clipped": self._learn(rows, self.problems.prompts[batch].flatten(0, 1))}

    def _estimate(self, rows, batch):
        scores = self.task.scores(self.problems, batch[rows["group"]], rows["tokens"])
        columns = {name: [score[name] for score in scores] for name in scores[0]}
        turns = {name: columns.pop(f"turn_{name}") for name in ("reward", "state") if f"turn_{name}" in columns}
        return self.method.estimate(rows["reward"], rows["group"], rows["mask"].sum(1), columns=columns, turns=turns)

    def _chosen(self):
        def next_row():
            number = next(self.order)
            return _key(number), {"number": number}

        rows = self.chooser.choose(self.arm.prompts, next_row, self.count, self.steps_done, self.seed)
        return [row["number"] for row in rows]

    def _allocated_rollout(self, batch):
        pool = Pool(self.arm.prompts * self.arm.group, self.history[batch])
        rounds = []
        while any(counts := self.method.allocate(pool)):
            rounds.append(rows := self._sample(batch, counts))
            for group, reward in zip(rows["group"].tolist(), rows["reward"].tolist(), strict=True):
                pool.rewards[group].append(reward)
        self.history[batch] = pool.history
        return {name: torch.cat([rows[name] for rows in rounds]) for name in rounds[0]}

    def _sample(self, batch, counts):
        groups, draws = [], []
        for group, (number, count) in enumerate(zip(batch.tolist(), counts, strict=True)):
            original, *rephrasings = ([{"role": "user", "content": text}] for text in self.problems.wordings[number])
            wanted = self.method.draws(Prompt(original, self.arm.group, columns={"rephrasings": rephrasings}), count)
            groups += [group] * len(wanted)
            draws += wanted
        groups, wordings = torch.tensor(groups), torch.tensor([draw.wording for draw in draws])
        temperatures = torch.tensor([draw.temperature or 1.0 for draw in draws])
        responses = self.task.sample(self.policy, self.problems, batch[groups], wordings, temperatures, self.luck)
        scores = self.task.scores(self.problems, batch[groups], responses.tokens)
        return {
            "group": groups,
            "prompt": groups * self.problems.prompts.shape[1] + (0 if self.method.declares("anchored") else wordings),
            "tokens": responses.tokens,
            "mask": responses.mask,
            "sampler_log_probs": responses.log_probs,
            "reward": torch.tensor([score["score"] for score in scores], dtype=torch.float64),
        }

    def _learn(self, rows, prompts):
        """Takes the optimiser's steps, and returns the share of all tokens that the loss clipped."""
        updates = self.method.config.updates_per_rollout
        update_of_row = rows["group"] * updates // (rows["group"].max() + 1)
        mini_batches = [self._prepared(_take(rows, update_of_row == update)) for update in range(updates)]
        with torch.no_grad():
            for later in mini_batches[1:]:
                later["old"] = _log_probs(self.policy, prompts, later)
        clipped = sum(self._update(prompts, mini_batch) for mini_batch in mini_batches)
        return clipped / rows["mask"].sum().item()

    def _prepared(self, rows):
        """With each row's weight, and without the rows that have no gradient. One stays, so that a pass can run."""
        rows["weight"] = self.method.weights(rows["mask"].sum(1), rows["group"])
        if not self.frozen:
            needed = rows["advantage"].any(1)
            needed[0] |= ~needed.any()
            rows = _take(rows, needed)
        width = rows["mask"].nonzero()[:, 1].max() + 1
        return {name: values[:, :width] if values.ndim == 2 else values for name, values in rows.items()}

    def _update(self, prompts, rows):
        log_probs = _log_probs(self.policy, prompts, rows)
        with torch.no_grad():
            others = {name: _log_probs(model, prompts, rows) for name, model in self.frozen.items()}
        others["rollout_log_probs"] = rows["sampler_log_probs"]
        old = rows.get("old", log_probs.detach())
        loss, metrics = self.method.loss(log_probs, old, rows["advantage"], rows["mask"], rows["weight"], **others)
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.weights.values(), 1.0, foreach=True)
        self.optimizer.step()
        clipped = sum(share for name, share in metrics.items() if name.startswith(("grpo/clip_q", "grpo/clipped")))
        return clipped * rows["mask"].sum().item()


def token_advantages(per_turn, is_end, mask):
    """Each token gets its turn's advantage. An end token belongs to the turn that it ends."""
    turn = is_end.cumsum(1) - is_end.long()
    return per_turn.gather(1, turn * mask) * mask


def _log_probs(policy, prompts, rows):
    return policy.log_probs(prompts, rows["prompt"], rows["tokens"])


def _take(rows, chosen):
    return {name: values[chosen] for name, values in rows.items()}


def _key(number):
    """A history takes no key of 0."""
    return number + 1


def _shuffled_epochs(count, seed):
    order = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=order).tolist()

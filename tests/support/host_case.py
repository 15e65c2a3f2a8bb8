"""One model and one rollout per recipe, the same in every host's environment.

A host's test pushes `case(recipe)` through its real adapter, and compares the result with `expected(recipe)`.
Every optimiser step is taken at the weights of `model("policy")`: use a learning rate of 0 and no gradient clipping.
"""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from grpo_plugins import Method, Prompt
from grpo_plugins.hosts.common.update_plan import plan_update
from support.models import TINY

ROOT = Path(__file__).parents[2]


RECIPES = ("grpo", "dr_grpo", "dapo", "abc_grpo", "ta_grpo", "mdp_grpo", "rl_zvp", "deepseek_v32")
CHANGES = {"rl_zvp": {"updates_per_rollout": 2}}
"""To the `grpo` block of a recipe that takes more updates than the case has prompts."""
GROUP_SIZE, PROMPTS, BUDGET = 4, 8, 12
PAD, END, VOCABULARY = 0, 1, TINY["vocab_size"]
TOLERANCE = 1e-5
# Role: (seed, scale) of the noise that sets it apart from the policy.
DRIFT = {"policy": (0, 0.0), "old": (1, 0.02), "reference": (2, 0.04)}


def model(role="policy"):
    """The policy, the `old` one that the rows' old log-probs come from, or the `reference`."""
    config = LlamaConfig(**TINY, pad_token_id=PAD, eos_token_id=END, bos_token_id=None, tie_word_embeddings=False)
    built = LlamaForCausalLM(config).float()
    seed, scale = DRIFT[role]
    base, drift = torch.Generator().manual_seed(100), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(built.named_parameters()):
            parameter.copy_(0.2 * torch.randn(parameter.shape, generator=base) + ("norm" in name))
            parameter.add_(scale * torch.randn(parameter.shape, generator=drift))
    return built


def tokenizer():
    """Token n is the word `tn`, and the chat template adds no token."""
    words = {"<pad>": PAD, "<end>": END} | {f"t{token}": token for token in range(2, VOCABULARY)}
    core = Tokenizer(models.WordLevel(words, unk_token="t2"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<end>", chat_template=template)


def messages(tokens):
    return [{"role": "user", "content": " ".join(f"t{token}" for token in tokens)}]


def log_probs(scorer, prompt, response):
    logits = scorer(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[torch.arange(len(response)), response]


@dataclass(frozen=True)
class Row:
    group: int
    draw: int
    wording: int
    temperature: float
    prompt: list
    """The original wording, which the row is scored on."""
    sampled_from: list
    response: list
    """It ends with END unless it was cut off at BUDGET."""
    reward: float
    n_constraints: int
    rollout_log_probs: list
    old_log_probs: list
    ref_log_probs: list

    @property
    def truncated(self):
        return self.response[-1] != END


@dataclass(frozen=True)
class Case:
    method: Method
    data: list
    """PROMPTS data set rows: `prompt`, `rephrasings` and `n_constraints`."""
    rows: list
    """Group by group, each in the order of the method's draws."""


@cache
def case(recipe):
    """Groups 1, 2 and 3 are tied, so the second of four mini-batches is dead. Dynamic sampling leaves no ties."""
    config = Method.from_recipe(recipe).config.model_copy(update=CHANGES.get(recipe))
    method, rng = Method(config, response_budget=BUDGET), random.Random(0)
    ties = {} if method.config.dynamic_sampling else {1: 0.25, 2: 0.0, 3: 1.0}
    old, reference = model("old"), model("reference")
    data, rows = [], []

    def tokens(count):
        return rng.choices(range(2, VOCABULARY), k=count)

    for group in range(PROMPTS):
        wordings = [tokens(2 + (3 * group + wording) % 7) for wording in range(4)]
        prompt, count = wordings[0], 1 + group % 4
        data.append(
            {"prompt": messages(prompt), "rephrasings": list(map(messages, wordings[1:])), "n_constraints": count}
        )
        draws = method.draws(Prompt(messages(prompt), GROUP_SIZE, columns=data[-1]))
        rewards = [0.0, 1.0, *rng.choices([0.0, 0.25, 0.75, 1.0], k=len(draws) - 2)]
        rng.shuffle(rewards)
        for number, (draw, reward) in enumerate(zip(draws, rewards, strict=True)):
            length = rng.randint(1, BUDGET + 2)
            response = [*tokens(length - 1), END][:BUDGET]
            with torch.no_grad():
                before, anchor = (log_probs(scorer, prompt, response).tolist() for scorer in (old, reference))
            sampler = torch.tensor([min(value + rng.uniform(-1, 1), 0.0) for value in before]).tolist()
            drawn = (group, number, draw.wording, draw.temperature or 1.0, prompt, wordings[draw.wording])
            rows.append(Row(*drawn, response, ties.get(group, reward), count, sampler, before, anchor))
    return Case(method, data, rows)


def flat(gradients):
    """One vector from `{parameter name: gradient}`, in the order of the names."""
    return torch.cat([gradients[name].detach().flatten() for name in sorted(gradients)])


def flat_gradient(module):
    return flat({name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in module.named_parameters()})


@cache
def expected(recipe):
    """The advantages and gradients with no host: each row on its own, straight through `Method`."""
    method, rows, policy = case(recipe).method, case(recipe).rows, model()
    lengths = torch.tensor([len(row.response) for row in rows])
    estimate = method.estimate(
        [row.reward for row in rows],
        [row.group for row in rows],
        lengths,
        [row.truncated for row in rows],
        {"n_constraints": [row.n_constraints for row in rows]},
    )
    plan = plan_update(method, estimate, lengths, method.config.updates_per_rollout, drop_dead_rows=False)
    gradients = []
    for mini_batch in plan.mini_batches:
        policy.zero_grad()
        for number in mini_batch.rows.tolist():
            row = rows[number]
            logits = policy(torch.tensor([row.prompt + row.response])).logits[:, len(row.prompt) - 1 : -1]
            drawn = torch.distributions.Categorical(logits=logits)
            new = drawn.log_prob(torch.tensor([row.response]))
            columns = {name: values[[number]] for name, values in estimate.columns.items()}
            given = (row.old_log_probs, row.ref_log_probs, row.rollout_log_probs)
            old, reference, sampler = (torch.tensor([values]) for values in given)
            advantage, weight = estimate.advantages[[number]], plan.weights[[number]]
            method.loss(
                new, old, advantage, torch.ones_like(new), weight, reference, sampler, drawn.entropy(), columns
            )[0].backward()
        gradients.append(flat_gradient(policy))
    return {"advantages": estimate.advantages, "gradients": torch.stack(gradients)}


def assert_same(found, wanted):
    """Relative error of the advantages, and of each step's gradient. A zero gradient must be exactly zero."""
    for name in ("advantages", "gradients"):
        ours, theirs = found[name].double(), wanted[name].double()
        assert ours.shape == theirs.shape, f"{name}: shape {list(ours.shape)}, not {list(theirs.shape)}"
        error, size = (ours - theirs).norm(dim=-1), theirs.norm(dim=-1)
        assert size.any(), f"{name}: all zero"
        assert (error <= TOLERANCE * size).all(), f"{name}: relative error {(error / size).tolist()}"

"""Learner time against stock verl, side by side on the same workers, model and rows.

    PYTHONPATH=tests python tests/benchmarks/learner.py cpu|gpu|megatron [--cases NAME ...] [--repeats N] [OVERRIDE ...]

Learner time is balancing, old log-probs, advantages and the update, as the driver sees them: Ray and TransferQueue
are included. Both sides get the same settings, and each is credited with its best micro-batch size.
`megatron` is that engine on a CPU, and needs the Python of `.venv-engines`.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import torch
from support.models import random_model, save_setup
from support.rig import Row, started
from support.teacher_cases import with_teacher, with_verls_loss

from grpo_plugins.hosts.verl.learner.lean.prefixes import repeated_share

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
KL = [f"{ACTOR}.use_kl_loss=true", "actor_rollout_ref.ref.log_prob_use_dynamic_bsz=true"]
# Both sides get these. `grpo_packed` gives stock the FlashAttention 2 kernel without the flash-attn package.
FASTEST = {
    "cpu": [f"{MODEL}.override_config.attn_implementation=grpo_packed"],
    "megatron": [],
    "gpu": [
        f"{MODEL}.override_config.attn_implementation=grpo_packed",
        f"{MODEL}.enable_gradient_checkpointing=false",
        f"{MODEL}.use_liger=true",
        f"{MODEL}.use_fused_kernels=true",
        f"{MODEL}.fused_kernel_options.impl_backend=triton",
        f"{ACTOR}.fsdp_config.reshard_after_forward=false",
        f"+{ACTOR}.optim.override_optimizer_config={{fused:true}}",
    ],
}
# Long rows need larger micro-batches than the CPU's usual 1,024 tokens, and the two sides prefer different ones.
CPU_BUDGETS = {"agent": [1024, 4096], "system": [2048, 8192]}


def cpu_model(layers=8):
    """SmolLM2-135M's proportions, at 8M weights. With 19 layers it has twice as many."""
    shape = dict(vocab_size=8192, hidden_size=256, intermediate_size=688, num_hidden_layers=layers, head_dim=64)
    heads = dict(num_attention_heads=4, num_key_value_heads=2)
    return random_model("llama", **shape, **heads, tie_word_embeddings=True, initializer_range=0.02)


def gpu_model():
    """Qwen3-1.7B's shape."""
    shape = dict(vocab_size=151936, hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, head_dim=128)
    heads = dict(num_attention_heads=16, num_key_value_heads=8)
    with torch.device("cuda"):
        return random_model("qwen3", **shape, **heads, tie_word_embeddings=True, initializer_range=0.02)


def workload(vocabulary, shrink, groups, tied, prompt_length, seed):
    """Groups of 8 with log-normal response lengths, about 640 tokens before shrinking."""
    generator = torch.Generator().manual_seed(seed)
    ties = set(torch.randperm(groups, generator=generator)[:tied].tolist())
    rows = []
    for group in range(groups):
        prompt = torch.randint(2, vocabulary, (prompt_length // shrink,), generator=generator).tolist()
        for draw in range(8):
            length = int((torch.randn(1, generator=generator) * 0.5 + 6.4).exp().clamp(32, 2048)) // shrink
            response = torch.randint(2, vocabulary, (length,), generator=generator).tolist()
            rows.append(Row(group, prompt, response, float(group in ties or draw % 2), draw))
    return rows


def agent_workload(vocabulary, groups=2, turns=8):
    """One output a turn, with no ties. A task of 100 tokens; then turns of about 24 tokens, and 16 from a tool."""
    random, rows = Random(0), []
    for group in range(groups):
        task = random.choices(range(2, vocabulary), k=100)
        for draw in range(8):
            prompt = task
            for turn in range(turns):
                response = random.choices(range(2, vocabulary), k=round(24 * random.lognormvariate(0, 0.5)))
                rows.append(Row(group, prompt, response, float(draw % 2), draw, turn))
                prompt = prompt + response + random.choices(range(2, vocabulary), k=16)
    return rows


def system_workload(vocabulary, groups=4):
    """No ties. One system prompt of 1,000 tokens, questions of 20 and answers of 200."""
    text = partial(Random(0).choices, range(2, vocabulary))
    system = text(k=1000)
    prompts = [system + text(k=20) for _ in range(groups)]
    return [Row(n, prompt, text(k=200), float(draw % 2), draw) for n, prompt in enumerate(prompts) for draw in range(8)]


def with_teachers_scores(rows):
    """verl's loss reads scores that its servers stored. Their values do not change the time."""
    return [replace(row, stored={"teacher_logprobs": -torch.ones(len(row.prompt + row.response), 1)}) for row in rows]


def distilling_in_verls_way(rig, trainer):
    """verl has no teacher on the learner's devices, so ours goes through its pass for a reference model."""

    def score(batch):
        batch.extra_info["grpo_longest_row"] = 0  # no hint has made a row longer
        return trainer.actor_rollout_wg.compute_teacher_log_prob(batch)

    trainer.use_reference_policy, trainer.ref_in_actor = True, False
    trainer.ref_policy_wg = SimpleNamespace(compute_ref_log_prob=score)
    with_verls_loss(rig, trainer, use_task_rewards=False)


def distinct_share(rows):
    tokens = [np.array(row.prompt + row.response) for row in rows]
    return 1 - repeated_share(tokens)


def report(side, by_budget, skip):
    """Prints each token budget's runs, and returns the best budget's median seconds."""
    medians = []
    for tokens, runs in by_budget.items():
        totals = [sum(stages.values()) for _, stages in runs[skip:]]
        medians.append(statistics.median(totals))
        metrics, stages = runs[-1]
        spread, parts = f"{min(totals):.2f} to {max(totals):.2f}", [round(value, 2) for value in stages.values()]
        print(f"  {side}, {tokens} tokens per micro-batch: {medians[-1]:.2f} s ({spread}); stages {parts}", end="")
        print(f"; gradient norm {metrics['actor/grad_norm']:.4f}")
    return min(medians)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine", choices=FASTEST)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, nargs="*", help="micro-batch budgets; each side keeps its best")
    parser.add_argument("--cases", nargs="*", help="all by default")
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--tied", type=int, default=7)
    parser.add_argument("--prompt-length", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    options, overrides = parser.parse_known_args()

    on_gpu = options.machine == "gpu"
    shrink = 1 if on_gpu else 8
    model = gpu_model() if on_gpu else cpu_model()
    rows = workload(model.config.vocab_size, shrink, options.groups, options.tied, options.prompt_length, options.seed)
    untied = [replace(row, reward=float(row.draw % 2)) for row in rows]
    cases = {
        "one": ("one update per rollout", 1, rows, []),
        "four": ("four updates per rollout", 4, rows, []),
        "kl": ("verl's KL loss, four updates", 4, rows, []),
        "kl_share": ("the same, scoring a quarter of the tied rows", 4, rows, ["grpo.kl_row_share=0.25"]),
        "untied": ("no ties, one update", 1, untied, []),
        "agent": ("agents with 8 turns", 1, agent_workload(model.config.vocab_size), []),
        "system": ("a long system prompt", 1, system_workload(model.config.vocab_size), []),
        "teacher": ("a teacher of twice the size", 1, with_teachers_scores(untied), ["recipe=opd"]),
        "nothing": ("no ties, skip_dead_work=false", 1, untied, ["grpo.skip_dead_work=false"]),
    }
    names = options.cases or list(cases)
    with tempfile.TemporaryDirectory() as folder:
        setup = save_setup(Path(folder), model.bfloat16())
        del model
        torch.cuda.empty_cache()
        machine = [f"+machine={options.machine}"]
        if options.machine == "megatron":
            from engines.megatron_cases import FLOAT32, MACHINE

            machine = [*MACHINE, *FLOAT32]
        flags = [*machine, "+recipe=grpo", "grpo.aggregation=token-mean", *setup]
        flags += [f"{ACTOR}.optim.lr=0"]  # so that every repeat sees the same model
        flags += [f"data.train_batch_size={options.groups}", f"data.max_response_length={2048 // shrink}"]
        flags += [f"data.max_prompt_length={options.prompt_length // shrink}", "actor_rollout_ref.rollout.n=8"]
        with_reference = any(name.startswith("kl") for name in names)
        with started(*flags, *FASTEST[options.machine], *overrides, *KL * with_reference) as rig:
            rig.learn(rig.learner(), untied[:8])  # allocates the optimiser's state
            for name in names:
                title, updates, batch, ours = cases[name]
                if name == "teacher":
                    save_setup(Path(folder, name), cpu_model(layers=19).bfloat16())
                    ours = [*ours, f"grpo.teacher.model={folder}/teacher/model"]
                # verl cuts mini-batches of 8 rows for each prompt, whatever an episode's turns.
                size = f"{ACTOR}.ppo_mini_batch_size={len(batch) // 8 // updates}"
                prompts = f"data.train_batch_size={len(batch) // 8}"
                budgets = options.tokens or ([16384] if on_gpu else CPU_BUDGETS.get(name, [1024]))
                runs = {"stock": {}, "ours": {}}
                # On a GPU the first round compiles kernels and fills the allocator, and is left out.
                for _, tokens, side in product(range(options.repeats + on_gpu), budgets, runs):
                    flags = [
                        size,
                        prompts,
                        "algorithm.adv_estimator=grpo",
                        f"{ACTOR}.ppo_max_token_len_per_gpu={tokens}",
                    ]
                    flags += [f"{ACTOR}.use_kl_loss={name.startswith('kl')}"]
                    trainer = rig.learner(*flags, stock=True) if side == "stock" else rig.learner(*flags, *ours)
                    if name == "teacher":
                        with_teacher(rig, rig.learner(*flags, *ours) if side == "stock" else trainer)
                        if side == "stock":
                            distilling_in_verls_way(rig, trainer)
                    runs[side].setdefault(tokens, []).append(rig.learn(trainer, batch))
                tokens = sum(len(row.prompt + row.response) for row in batch)
                print(f"{title}: {len(batch)} rows, {tokens} tokens, of which {distinct_share(batch):.1%} are distinct")
                stock, mine = (report(side, by_budget, on_gpu) for side, by_budget in runs.items())
                print(f"  ratio {stock / mine:.2f}x", flush=True)


if __name__ == "__main__":
    main()

"""Which rank and which micro-batch each row goes to, and how many tokens then run."""

import itertools
from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.rig import composed
from tensordict import TensorDict

from grpo_plugins.hosts.verl.learner.dealing import Limits, RowSizes, deal
from grpo_plugins.hosts.verl.learner.lean.micro_batches import KEYS_PER_TOKEN, TreeCutter
from grpo_plugins.hosts.verl.learner.lean.packing import PrefixTree
from grpo_plugins.hosts.verl.learner.lean.prefixes import needed_tokens, repeated_share

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3), st.integers(2, 300)), max_size=70),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_every_row_runs_once_and_every_rank_gets_what_the_engine_needs(rows, ranks, multiple):
    groups, draws, lengths = torch.tensor(sorted(rows), dtype=torch.long).view(-1, 3).T
    shares = deal(RowSizes(lengths, lengths // 2, groups, 4 * groups + draws), 2, Limits(ranks, multiple, 6))
    (count,) = set(map(len, shares))
    assert len(shares) == ranks
    assert count and not count % multiple
    assert sorted(itertools.chain(*shares)) == list(range(count * ranks))


def as_batch(rows):
    """Each row is a prompt and a response."""
    fields = {"input_ids": [torch.cat(row) for row in rows], "response_mask": [torch.ones_like(r) for _, r in rows]}
    return TensorDict({k: torch.nested.as_nested_tensor(v, layout=torch.jagged) for k, v in fields.items()}, len(rows))


def trees(rows, budget, extra=0):
    cutter, tokens = TreeCutter(batch := as_batch(rows), budget), needed_tokens(batch)
    parts = cutter.cut(count := min(cutter.fewest() + extra, len(rows)))
    assert len(parts) == count and sorted(itertools.chain(*parts)) == list(range(len(rows)))
    return [(part, PrefixTree([tokens[row] for row in part], "cpu")) for part in parts]


few_tokens = st.lists(st.integers(0, 1), min_size=1, max_size=8).map(torch.tensor)


@seeded
@given(st.lists(st.tuples(few_tokens, few_tokens), min_size=1, max_size=20), st.integers(16, 60), st.integers(0, 9))
def test_a_micro_batch_holds_its_rows_within_the_budget_of_tokens_keys_and_logits(rows, budget, extra):
    for part, tree in trees(rows, budget, extra):
        assert tree.tokens[tree.places].tolist() == torch.cat([torch.cat(rows[row])[:-1] for row in part]).tolist()
        assert len(tree.tokens) + (sum(tree.segments.keys) - len(tree.tokens)) / KEYS_PER_TOKEN <= budget
        assert sum(len(rows[row][1]) for row in part) <= budget


def episodes(groups, prompt_length, turns):
    """Groups of 8, with log-normal responses. Each turn's prompt is the turns before it, and a tool's 20 tokens."""
    random, generator, rows, numbers = Random(0), torch.Generator().manual_seed(0), [], []

    def text(length):
        return torch.randint(30000, (int(length),), generator=generator)

    for group in range(groups):
        start = text(prompt_length)
        for draw in range(8):
            prompt = start
            for _ in range(turns):
                rows.append((prompt, response := text(random.lognormvariate(6.4, 0.5) / turns)))
                numbers.append((len(prompt) + len(response), len(prompt), group, 8 * group + draw))
                prompt = torch.cat([prompt, response, text(20)])
    return rows, RowSizes(*torch.tensor(numbers).T)


@pytest.mark.parametrize(
    ("groups", "prompt_length", "turns", "ranks"),
    [(15, 2000, 1, 8), (143, 2000, 1, 32), (15, 200, 8, 1), (15, 200, 8, 8)],
)
def test_on_any_number_of_ranks_few_tokens_run_twice_and_the_work_is_balanced(groups, prompt_length, turns, ranks):
    rows, sizes = episodes(groups, prompt_length, turns)
    loads = [
        sum(len(tree.tokens) for _, tree in trees([rows[at] for at in share if at < len(rows)], 16384))
        for share in deal(sizes, 2, Limits(ranks, 1, 8))
    ]
    tokens = needed_tokens(as_batch(rows))
    distinct = sum(map(len, tokens)) * (1 - repeated_share(tokens))
    assert distinct <= sum(loads) < 1.15 * distinct < 0.5 * sum(map(len, tokens))
    assert max(loads) < 1.2 * sum(loads) / ranks


def test_virtual_pipelines_need_whole_rounds_of_micro_batches():
    actor = "actor_rollout_ref.actor"
    flags = [
        f"{actor}.megatron.{kind}_model_parallel_size={size}"
        for kind, size in [("pipeline", 4), ("virtual_pipeline", 2)]
    ]
    config = composed(
        "model_engine=megatron", f"{actor}.use_dynamic_bsz=false", f"{actor}.ppo_micro_batch_size_per_gpu=3", *flags
    )
    assert Limits.of(config, "actor", 2, 1).multiple == 12

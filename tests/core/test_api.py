"""What a plugin can do besides returning a value: drop, batch, put, columns for a loss, the step and a state."""

import itertools
import json

import pytest
import torch
from support.plugins import registry_with

from grpo_plugins import Candidates, ConfigError, DataError, Method, PluginError, Pool, Prompt, declare
from grpo_plugins.core.rehearsal import rehearse
from grpo_plugins.hosts.common.outcomes import Columns
from grpo_plugins.hosts.common.rollout_plan import ScoredRows, plan_rollout
from grpo_plugins.hosts.common.rules import column_problems
from grpo_plugins.hosts.common.update_plan import plan_update, with_some_dead_rows
from grpo_plugins.testing import check_plugin


def method(config, **plugins):
    return Method.from_config(config, registry=registry_with(**plugins), response_budget=8)


def planned(chosen, rewards, lengths, reported=None, truncated=False, seed=0):
    count = len(rewards)
    rewards, columns = torch.tensor(rewards, dtype=torch.float64), Columns(reported or [{}] * count, [{}] * count)
    drawn = [None] * count, torch.zeros(count)
    rows = ScoredRows(
        rewards, [n // 2 for n in range(count)], torch.tensor(lengths), [truncated] * count, columns, *drawn
    )
    return plan_rollout(chosen, rows, updates=1, drop_dead_rows=True, step=1, seed=seed)


def test_the_runs_seed_decides_which_dead_rows_run():
    chosen = Method.from_config({"kl": "k3", "kl_row_share": 0.5})
    first, again, other = (planned(chosen, [1] * 64, [3] * 64, seed=seed).weights for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)


def drop_long(groups):
    groups.drop(groups.lengths > 4)
    return groups.rewards


def moving_baseline(groups):
    baseline = groups.state.get("baseline", 0.0)
    groups.state["baseline"] = (baseline + groups.batch("rewards").mean()) / 2
    return groups.rewards - baseline


@declare(columns="steps", zero_at_zero_advantage=True)
def process(tokens):
    return -(tokens.advantages + tokens.column("steps")) * tokens.ratio


def test_dropped_rows_leave_the_baseline_and_the_denominators_but_not_the_logged_reward():
    chosen = method({"shapers": ["drop_long"], "estimator": "dr_grpo"}, shapers=[drop_long])
    found = chosen.estimate([1, 0, 1, 1, 0], [0, 0, 0, 0, 1], lengths=[1, 2, 5, 6, 7])
    assert found.advantages.tolist() == [0.5, -0.5, 0, 0, 0]
    assert chosen.weights([1, 2, 5, 6, 7], keep=found.scored).tolist() == [0.5, 0.25, 0, 0, 0]
    assert (found.metrics["grpo/reward"], found.metrics["grpo/dropped_share"]) == pytest.approx((0.6, 0.6))
    assert not chosen.estimate([1, 0], [0, 0], lengths=[5, 5]).scored.any()


def test_an_episodes_rows_are_dropped_and_labelled_together():
    def label(groups):
        groups.put("double", 2 * groups.rewards)
        groups.drop(groups.rewards == 3)
        return groups.rewards

    found = method({"shapers": ["label"]}, shapers=[label]).estimate([1, 1, 3, 3, 2], [0] * 5, episode_ids="aabbc")
    assert (found.scored.tolist(), found.columns["double"].tolist()) == ([1, 1, 0, 0, 1], [2, 2, 6, 6, 4])


def test_batch_covers_groups_of_every_size_and_sees_what_was_put():
    def mark(groups):
        groups.put("size", groups.size)
        return groups.rewards

    @declare(columns="size")
    def totals(groups):
        return groups.column("size") + 10 * groups.batch("size").sum() + 1000 * groups.batch("lengths").sum()

    chosen = method({"shapers": ["mark"], "estimator": "totals"}, shapers=[mark], estimators=[totals])
    assert chosen.advantages([1, 0, 1, None], "aabb", lengths=[1, 1, 1, 1]).tolist() == [3052, 3052, 3051, 0]
    assert list(column_problems(chosen, [], [])) == []


@pytest.mark.parametrize("misuse", [lambda g: g.drop(g.rewards.long()), lambda g: g.put("x", g.rewards / 0)])
def test_misuse_is_named(misuse):
    def wrong(groups):
        misuse(groups)

    with pytest.raises(PluginError, match=r"(drop|put)\("):
        method({"shapers": ["wrong"]}, shapers=[wrong]).estimate([1, 0], [0, 0])


def test_a_state_advances_once_a_step_whatever_the_group_sizes_and_resumes_from_json():
    first, resumed = (method({"estimator": "moving_baseline"}, estimators=[moving_baseline]) for _ in range(2))
    assert first.advantages([1, 1, 1], "aab").tolist() == [1, 1, 1]
    resumed.state = json.loads(json.dumps(first.state))
    assert resumed.advantages([1, 1, 1], "aab").tolist() == [0.5, 0.5, 0.5]
    assert resumed.state == {"moving_baseline": {"baseline": 0.75}}
    assert (rehearse(resumed).needs, resumed.state["moving_baseline"]) == (
        ["moving_baseline keeps a state"],
        {"baseline": 0.75},
    )


def test_every_record_has_the_step_and_none_makes_one_up():
    seen = []

    def note(record, result):
        seen.append(record.step)
        return result

    def estimator(groups):
        return note(groups, groups.centered)

    def loss(tokens):
        return note(tokens, tokens.ratio)

    def sampler(prompt, draws):
        return note(prompt, draws)

    @declare(allocates=True)
    def allocator(pool):
        return note(pool, torch.ones(1, dtype=torch.long))

    @declare(chooses=True)
    def chooser(candidates):
        return note(candidates, torch.arange(1))

    config = {"estimator": "estimator", "loss": "loss", "samplers": ["chooser", "allocator", "sampler"]}
    chosen = method(config, estimators=[estimator], losses=[loss], samplers=[sampler, allocator, chooser])
    one = torch.ones(1, 1)
    chosen.choose(Candidates(1, one, one, one[0]), step=1)
    chosen.allocate(Pool(1, one), step=2)
    chosen.draws(Prompt([], 1), 1, step=3)
    chosen.advantages([1, 0], [0, 0], step=4)
    chosen.loss(one, one, one, one, step=5)
    assert seen == [1, 2, 3, 4, 5]
    with pytest.raises(ConfigError, match="pass step="):
        chosen.advantages([1, 0], [0, 0])
    assert rehearse(chosen).needs == [f"{name} reads the step" for name in ("estimator", "loss", "sampler")]


def test_a_tied_row_runs_only_if_a_column_gives_it_a_signal():
    reported = [{"steps": [0.5, -1]}, {"steps": [0, 0]}, {"steps": 0}, {"steps": 2.0}]
    plan = planned(method({"loss": "process"}, losses=[process]), [1, 1, 0, 0], [3, 2, 1, 2], reported)
    assert plan.rows().tolist() == [0, 3]
    # The first list lacks the end token, which gets 0.
    assert [row.tolist() for row in plan.columns["steps"]] == [[0.5, -1, 0], [0, 0], [0], [2, 2]]


@pytest.mark.parametrize(
    ("steps", "truncated", "message"),
    [([1], False, "has 3 tokens"), ([1, 1], True, "has 3 tokens"), ("a", False, "a number"), (None, False, "a number")],
)
def test_a_column_that_does_not_fit_the_response_is_refused(steps, truncated, message):
    with pytest.raises(DataError, match=f"Row 0 of the column 'steps'.*{message}"):
        planned(method({"loss": "process"}, losses=[process]), [1, 0], [3, 3], [{"steps": steps}] * 2, truncated)


def test_tiny_advantages_are_not_taken_for_a_tie():
    def tiny(groups):
        return 1e-7 * groups.centered

    def same(groups):
        return groups.rewards

    chosen = method({"estimator": "tiny", "advantage_shapers": ["same"]}, estimators=[tiny], shapers=[same])
    assert chosen.advantages([1, 0], [0, 0]).tolist() == [5e-8, -5e-8]


@pytest.mark.parametrize("name", ["keys", "items", "copy", "json", "schema", "model_dump", "model_config", "_hidden"])
def test_an_option_may_have_any_name(name):
    defined = {}
    exec(f"def scaled(groups, *, {name}: float = 1.0): return {name} * groups.centered", defined)
    chosen = method({"estimator": "scaled", "options": {"scaled": {name: 4}}}, estimators=[defined["scaled"]])
    assert chosen.advantages([1, 0], [0, 0]).tolist() == [2, -2]


def test_the_checks_pass_good_uses_and_name_bad_ones():
    assert "row_order" in check_plugin("shaper", drop_long)
    assert "state" in check_plugin("estimator", moving_baseline, skip=["learns_from_ties"])
    assert "zero_at_zero_advantage" in check_plugin("loss", process, columns={"steps": [[0.5, -1], 2]})

    def puts_across_groups(groups):
        groups.put("mean", groups.mean.mean())
        return groups.rewards

    @declare(columns="steps", zero_at_zero_advantage=True, signal_columns=())
    def hides_its_signal(tokens):
        return process(tokens)

    @declare(chooses=True)
    def for_good(candidates):
        return (candidates.right[:, 0] < 8).nonzero().flatten()

    def negative(tokens):
        return tokens.old_log_probs

    for kind, plugin, check in [
        ("shaper", puts_across_groups, "other_groups"),
        ("loss", hides_its_signal, "zero_at_zero_advantage"),
        ("sampler", for_good, "no_starvation"),
        ("correction", negative, "not_negative"),
    ]:
        with pytest.raises(PluginError, match=f"fails `{check}`"):
            check_plugin(kind, plugin, columns={"steps": [1.0]})


@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean", "prompt-mean"])
def test_scoring_a_share_of_the_dead_rows_leaves_the_expected_gradient_unchanged(aggregation):
    chosen, share = Method.from_config({"kl": "k3", "aggregation": aggregation}), 0.25
    lengths = torch.tensor([3, 1, 2, 3, 1, 2])
    plan = plan_update(chosen, chosen.estimate([1, 0, 1, 1, 0, 0], "aabbcc"), lengths, 1, drop_dead_rows=False)
    new, reference = -torch.rand(2, 6, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    mask = torch.arange(3) < lengths[:, None]
    new.requires_grad_()

    def gradient(of):
        rows = of.rows()
        given = (new, new.detach(), of.estimate.advantages, mask, of.weights, reference)
        return torch.autograd.grad(chosen.loss(*(values[rows] for values in given))[0], new)[0]

    expected = 0
    for drawn in map(torch.tensor, itertools.product([False, True], repeat=6)):
        some = with_some_dead_rows(plan, drawn, share)
        assert len(some.rows()) == 2 + drawn[2:].sum()
        expected += share ** int(drawn.sum()) * (1 - share) ** int((~drawn).sum()) * gradient(some)
    torch.testing.assert_close(expected, gradient(plan), atol=1e-12, rtol=0)
    assert gradient(plan)[2:].any()


def test_each_number_that_the_reward_reports_is_logged_over_the_rows_that_have_it():
    reported = [{"score": 1, "style": 0.5, "reason": "Fine."}, {"style": 1, "acc": True}, {"style": None}, {"style": 9}]
    metrics = planned(Method.from_config({}), [1, 0, 1, float("nan")], [1] * 4, reported).metrics
    parts = {name: value for name, value in metrics.items() if name.startswith("grpo/reward/")}
    assert parts == {"grpo/reward/style": 0.75, "grpo/reward/acc": 1}

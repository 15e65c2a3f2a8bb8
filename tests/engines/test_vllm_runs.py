"""The recipes through verl's own command and vLLM rollout. Each run is made once, and serves many tests."""

from collections import Counter

import pyarrow.parquet
import pytest
import torch
from engines.vllm_runs import VllmRun, largest_error, sampling_log_probs
from transformers import AutoTokenizer

from grpo_plugins.toys.assets import toy_asset

pytestmark = pytest.mark.slow
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
SHORT = ["trainer.total_training_steps=2", "data.train_batch_size=8"]
TWO_RANKS = "trainer.n_gpus_per_node=2"
LIMIT = 7  # most answers to toy_constraints end with their seventh token, and some go on
RUNS = {
    "ta_grpo": ["+recipe=ta_grpo", "+task=toy_math", *SHORT, f"{ROLLOUT}.n=2"],
    "mdp_grpo": ["+recipe=mdp_grpo", "+task=toy_constraints", *SHORT, f"{ROLLOUT}.top_p=0.9", f"{ROLLOUT}.top_k=5"],
    "dapo": [
        *("+recipe=dapo", "+task=toy_constraints", "trainer.total_training_steps=2"),
        # Its samples have no seeds, so there are enough pairs that some surely tie, and some are cut off.
        *("data.train_batch_size=16", f"{ROLLOUT}.n=2", "grpo.dynamic_sampling.metric=reward"),
        *(f"data.max_response_length={LIMIT}", "grpo.options.overlong.buffer=1"),
        "grpo.shapers=[overlong,mask_truncated]",
    ],
    "adaptive_grpo": [
        *("+recipe=adaptive_grpo", "+task=toy_math", *SHORT, TWO_RANKS, f"{ROLLOUT}.full_determinism=true"),
        *(f"{MODEL}.lora_rank=8", f"{ACTOR}.optim.lr=3e-3"),
    ],
    "drop_in": [
        *("+task=toy_math", *SHORT, f"{ROLLOUT}.n=8", f"{ACTOR}.ppo_mini_batch_size=4"),
        *("algorithm.adv_estimator=dr_grpo", f"{ACTOR}.policy_loss.loss_mode=abc"),
    ],
}


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    outcomes = {}

    def run_once(name):
        if name not in outcomes:
            outcomes[name] = None
            outcomes[name] = VllmRun(tmp_path_factory.mktemp(name), *RUNS[name])
        return outcomes[name] or pytest.fail(f"The {name} run failed in an earlier test.")

    return run_once


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", RUNS)
def test_every_step_trains_and_no_sample_fails(run_of, name):
    steps = run_of(name).steps
    assert len(steps) == 2
    for step in steps:
        assert 0 < step["actor/grad_norm"] < float("inf")
        assert not step.get("grpo/failed_rows")


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stays_on_loopback(run_of, name):
    run_of(name).process.assert_on_loopback()


@pytest.mark.parametrize("name", RUNS)
def test_a_groups_samples_differ(run_of, name):
    groups = run_of(name).groups(1) + run_of(name).groups(2)
    answers = [{tuple(row["responses"].tolist()) for row in group if not row.get("grpo_wording")} for group in groups]
    assert sum(len(distinct) > 1 for distinct in answers) >= 2


@pytest.mark.parametrize("name", ["dapo", "drop_in"])
def test_a_plain_run_sends_no_seeds(run_of, name):
    assert {request["seed"] for request in run_of(name).requests} == {None}


@pytest.mark.parametrize(("name", "kind"), [("dapo", "FINAL_ONLY"), ("drop_in", "CUMULATIVE")])
def test_a_recipe_asks_for_final_outputs_only(run_of, name, kind):
    assert {request["output_kind"] for request in run_of(name).requests} == {kind}


@pytest.mark.parametrize("name", ["ta_grpo", "mdp_grpo", "adaptive_grpo"])
def test_a_seeded_run_never_sends_a_seed_twice(run_of, name):
    seeds = [request["seed"] for request in run_of(name).requests]
    assert None not in seeds
    assert len(set(seeds)) == len(seeds) == sum(step["grpo/rollouts"] for step in run_of(name).steps)


@pytest.mark.parametrize("name", ["dapo", "adaptive_grpo", "drop_in"])
def test_the_rollouts_and_the_actors_probabilities_agree_after_updates(run_of, name):
    assert max(step["training/rollout_probs_diff_mean"] for step in run_of(name).steps) < 1e-5


@pytest.mark.parametrize("name", ["dapo", "drop_in"])
def test_vllm_samples_from_the_weights_of_the_step_before(run_of, name):
    run = run_of(name)
    last = len(run.steps)
    assert largest_error(run.model_after(last - 1), run.rows(last)) < 5e-4
    assert largest_error(run.model_after(last), run.rows(last)) > 1e-2


def test_the_prefix_cache_was_in_use_while_the_weights_changed(run_of):
    assert any(request["cached_tokens"] for request in run_of("dapo").requests)


def test_ta_grpo_samples_from_each_wording_and_trains_on_the_original(run_of):
    run, tokenizer = run_of("ta_grpo"), AutoTokenizer.from_pretrained(toy_asset("toy_math", "model"))
    data = pyarrow.parquet.read_table(toy_asset("toy_math", "train.parquet")).to_pylist()
    for group in run.groups(2):
        assert Counter(int(row["grpo_wording"]) for row in group) == {0: 2, 1: 2, 2: 2, 3: 2}
        source = data[group[0]["extra_info"]["index"]]
        wordings = [source["prompt"], *source["rephrasings"]]
        prompts = tokenizer.apply_chat_template(wordings, add_generation_prompt=True)["input_ids"]
        for row in group:
            assert row["prompts"].tolist() == prompts[0]
            expected = sampling_log_probs(run.model_after(1), row, prompts[row["grpo_wording"]])
            assert_close(row["rollout_log_probs"], expected)


def test_mdp_grpo_gets_log_probs_from_after_the_temperature_and_both_filters(run_of):
    run = run_of("mdp_grpo")
    assert {(request["top_p"], request["top_k"]) for request in run.requests} == {(0.9, 5)}
    assert Counter(request["temperature"] for request in run.requests) == {0.1: 16, 0.4: 16, 0.7: 16, 1.0: 16}
    for row in run.rows(2):
        temperature = row["grpo_temperature"].item()
        expected = sampling_log_probs(run.model_after(1), row, temperature=temperature, top_k=5, top_p=0.9)
        assert_close(row["rollout_log_probs"], expected)
    hottest = [row for row in run.rows(2) if row["grpo_temperature"] == 1]
    assert largest_error(run.model_after(1), hottest) > 2e-3  # so the filters did cut something


def test_dapo_draws_again_for_tied_groups(run_of):
    run = run_of("dapo")
    assert [len(run.groups(step)) for step in (1, 2)] == [16, 16]
    assert len(run.requests) > 2 * 16 * 2


def test_a_response_is_truncated_only_if_the_limit_ended_it(run_of):
    run, end = run_of("dapo"), AutoTokenizer.from_pretrained(toy_asset("toy_constraints", "model")).eos_token_id
    at_the_limit = set()
    for number, step in enumerate(run.steps, start=1):
        rows = run.rows(number)
        cut = [row["responses"][-1].item() != end for row in rows]
        assert step["grpo/truncated_share"] == pytest.approx(sum(cut) / len(rows))
        assert [row["grpo_weight"].item() == 0 for row in rows] == cut
        at_the_limit |= {was_cut for row, was_cut in zip(rows, cut, strict=True) if len(row["responses"]) == LIMIT}
    assert at_the_limit == {True, False}


def test_adaptive_grpo_spends_its_budget_unevenly(run_of):
    sizes = [len(group) for group in run_of("adaptive_grpo").groups(2)]
    assert sum(sizes) == 8 * 8
    assert min(sizes) < 8 < max(sizes)


def test_full_determinism_keeps_both_replicas_busy(run_of):
    counts = Counter(request["replica"] for request in run_of("adaptive_grpo").requests)
    assert min(counts["0"], counts["1"]) > counts.total() / 4


def test_a_lora_adapter_is_served_as_an_adapter_and_follows_the_updates(run_of):
    run, base = run_of("adaptive_grpo"), toy_asset("toy_math", "model")
    assert all(request["adapter"] for request in run.requests)
    assert largest_error(base, run.rows(1)) < 5e-4
    assert largest_error(base, run.rows(2)) > 1e-2

"""A sample's route through our agent-loop worker, built as verl builds it, with a scripted engine and no Ray."""

import asyncio
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transfer_queue as tq
from support.models import random_model, save_setup
from support.settings import configured
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.rollout.replica import TokenOutput

from grpo_plugins import ConfigError, DataError
from grpo_plugins.hosts.verl.rollout.storing import NewRow, batches
from grpo_plugins.hosts.verl.rollout.worker import SamplingWorker

VERLS_WORKER = AgentLoopWorkerTQ.__ray_actor_class__
OURS = {"grpo_temperature", "grpo_wording"}


@register("scripted_turns")
class ScriptedTurns(AgentLoopBase):
    """Asks the engine once for each entry of the row's `outputs`, which has that output's other fields."""

    async def run(self, sampling_params, **row):
        prompt, results = await self.ct_build_initial_tokens(list(row["raw_prompt"])), []
        for fields in row["extra_info"]["outputs"]:
            said = await self.server_manager.generate("det-0", prompt_ids=prompt, sampling_params=sampling_params)
            response, mask = [*said.token_ids, 7], [1] * len(said.token_ids) + [0]
            results.append(
                AgentLoopOutput(prompt_ids=prompt, response_ids=response, response_mask=mask, metrics={}, **fields)
            )
            prompt = prompt + response
        return results


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    return " ".join(save_setup(tmp_path_factory.mktemp("loop"), random_model()))


@pytest.fixture
def sample(model_flags, monkeypatch):
    """Samples one prompt. Returns what the engine, the reward worker and TransferQueue got, and the report."""

    def run(flags="", worker_class=SamplingWorker, outputs=None, words="x", recipe="grpo", **columns):
        seen = SimpleNamespace(requests=[], scored=[], rows={}, puts=0, status=None)

        async def generate(request_id, *, sampling_params, **_):
            seen.requests.append((request_id, sampling_params))
            return TokenOutput(token_ids=[5, 6], log_probs=[-1, -2], extra_fields={"min_global_steps": 4})

        async def score(data):
            seen.scored.append(data)
            return {"reward_score": 0.5, "reward_extra_info": {"acc": 1}}

        async def put_rows(keys, partition_id, fields, tags):
            seen.puts += 1
            for number, (key, tag) in enumerate(zip(keys, tags, strict=True)):
                seen.rows[key] = {name: fields[name][number] for name in list(fields.keys())}, tag

        async def put_status(key, partition_id, tag):
            seen.status = tag["status"]

        monkeypatch.setattr(tq, "init", lambda: None)
        monkeypatch.setattr(tq, "async_kv_batch_put", put_rows)
        monkeypatch.setattr(tq, "async_kv_put", put_status)
        reward_worker = SimpleNamespace(
            compute_score=SimpleNamespace(remote=score),
            score_request=SimpleNamespace(remote=lambda request: score(request.as_data())),
        )
        config = configured(f"+machine=cpu +recipe={recipe} {model_flags} actor_rollout_ref.rollout.n=2 {flags}")
        row = {"uid": "u", "raw_prompt": [{"role": "user", "content": words}], "index": 3, "grpo_position": 0}
        row |= {"extra_info": {"outputs": outputs}, **({"agent_name": "scripted_turns"} if outputs else {}), **columns}

        async def main():
            worker = worker_class(
                config, SimpleNamespace(generate=generate, _load_balancer=None), None, [reward_worker]
            )
            await worker.generate_sequences(get_tensordict({k: [v] for k, v in row.items()}, {"global_steps": 7}))
            await asyncio.gather(*worker.background_tasks)
            if worker_class is SamplingWorker:
                seen.report = await worker.take_report(False)

        asyncio.run(main())
        return seen

    return run


@pytest.mark.parametrize("outputs", [None, [{"num_turns": 2}, {"num_turns": 4}]], ids=["one turn", "two outputs"])
def test_the_reward_and_the_store_get_what_verls_own_worker_gives_them(sample, outputs):
    ours, verls = sample(outputs=outputs), sample(worker_class=VERLS_WORKER, outputs=outputs)
    assert (ours.status, ours.puts, verls.puts) == ("finished", 1, 2)

    for mine, theirs in zip(ours.scored, verls.scored, strict=True):
        assert mine.batch.pop("response_mask").tolist() == ([[1, 1, 0]] * 2 if outputs else [[1, 1]])
        torch.testing.assert_close(mine.batch.to_dict(), theirs.batch.to_dict())
        np.testing.assert_equal(mine.non_tensor_batch, theirs.non_tensor_batch)

    assert ours.rows.keys() == verls.rows.keys() and len(ours.rows) == (4 if outputs else 2)
    for key, (fields, tag) in verls.rows.items():
        assert (ours.rows[key][0].keys() - OURS, ours.rows[key][1]) == (fields.keys(), tag)
        for name in fields.keys() - {"metrics"}:  # which are timings
            np.testing.assert_equal(*(np.asarray(row[name]) for row in (ours.rows[key][0], fields)), name)


def test_rows_are_stored_together_only_if_their_fields_can_be_joined():
    shapes = [{"ids": (3,)}, {"ids": (5,)}, {"ids": (5,), "more": (5,)}, {"ids": (4, 3)}, {"ids": (4, 5)}]
    rows = [NewRow(n, {name: torch.zeros(shape) for name, shape in each.items()}, {}) for n, each in enumerate(shapes)]
    assert [[row.key for row in batch] for batch in batches(rows)] == [[0, 1], [2], [3], [4]]


@pytest.mark.parametrize(("engine", "parameter"), [("vllm", "seed"), ("sglang", "sampling_seed")])
def test_under_full_determinism_each_turn_has_a_repeatable_seed_and_each_sample_an_id(sample, engine, parameter):
    flags = f"actor_rollout_ref.rollout.name={engine} actor_rollout_ref.rollout.full_determinism=true"
    first, again, other = (sample(flags, outputs=[{}] * 3, grpo_position=place).requests for place in (0, 0, 1))
    assert {(name, params[parameter]) for name, params in first} == {
        (name, params[parameter]) for name, params in again
    }
    assert len({params[parameter] for _, params in first + other}) == 12
    assert [len(list(turns)) for _, turns in itertools.groupby(sorted(name for name, _ in first + other))] == [3] * 4


@pytest.mark.parametrize(("tokens", "prompts", "routes"), [(1024, 8, 1), (1023, 8, 2), (1024, 7, 2)])
def test_an_episode_keeps_to_one_replica_and_so_does_a_group_with_a_long_prompt(sample, tokens, prompts, routes):
    flags = f"data.max_prompt_length=1024 data.train_batch_size={prompts}"
    requests = sample(flags, outputs=[{}] * 3, words="x " * tokens).requests
    assert (len(requests), len({name for name, _ in requests})) == (6, routes)


def reworded(sample, flags="", **row):
    wordings = [[{"role": "user", "content": "x x x"}]]
    return sample(f"grpo.options.rephrase.n=1 {flags}", recipe="ta_grpo", rephrasings=wordings, **row)


@pytest.mark.parametrize(("anchor", "lengths"), [(True, [1, 1, 1, 1]), (False, [1, 1, 3, 3])])
def test_a_rewording_is_trained_on_the_original_prompt_only_under_the_anchor(sample, anchor, lengths):
    seen = reworded(sample, f"grpo.options.rephrase.anchor={anchor}")
    assert sorted(tag["prompt_len"] for _, tag in seen.rows.values()) == lengths
    assert (seen.report.draws, seen.report.rewordings, seen.report.ignored_rewordings) == (4, 2, 0)


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [([{}, {}], "scripted_turns returns several outputs"), ([{"multi_modal_data": {"images": [1]}}], "Multimodal")],
)
def test_what_cannot_be_anchored_is_refused_by_name(sample, outputs, cause):
    fatal = reworded(sample, outputs=outputs).report.fatal
    assert isinstance(fatal, ConfigError) and cause in str(fatal)


def test_a_prompt_that_is_too_long_stops_the_run_unless_it_may_be_cut(sample):
    refused = sample("data.max_prompt_length=2", words="x x x")
    assert isinstance(refused.report.fatal, DataError) and "index 3 is too long" in str(refused.report.fatal)
    cut = sample("data.max_prompt_length=2 data.truncation=middle", words="x x x")
    assert (cut.report.fatal, [tag["prompt_len"] for _, tag in cut.rows.values()]) == (None, [2, 2])


def test_an_unknown_agent_loop_stops_the_run(sample):
    assert "scripted_turns" in str(sample(agent_name="scripted_turn").report.fatal)


def test_rewards_that_the_estimator_would_not_see_stop_the_run(sample):
    fatal = sample(outputs=[{"reward_score": 0.3}, {"reward_score": 1.0}]).report.fatal
    assert isinstance(fatal, DataError) and "different rewards" in str(fatal)
    seen = sample(outputs=[{"reward_score": 0.0}, {"reward_score": 1.0}])
    assert (seen.scored, [float(fields["rm_scores"].sum()) for fields, _ in seen.rows.values()]) == ([], [1.0] * 4)


def test_an_estimator_for_turns_gets_each_outputs_reward(sample):
    seen = sample(recipe="turn_return", outputs=[{"reward_score": 0.25}, {}, {"reward_score": 0.25}, {}])
    rows = [fields for key, (fields, _) in sorted(seen.rows.items()) if key.startswith("u_0")]
    assert [fields["extra_fields"]["turn_reward"] for fields in rows] == [[0.25], [0], [0.25], [0.5]]
    assert [float(fields["rm_scores"].sum()) for fields in rows] == [1.0] * 4
    twice = [{"reward_score": 0.25, "extra_fields": {"turn_reward": 1}}, {}]
    assert "Keep one" in str(sample(recipe="turn_return", outputs=twice).report.fatal)


def test_a_sample_that_fails_is_counted_by_its_cause(sample):
    seen = sample(outputs=[{"num_turns": "many"}])
    [(cause, count)] = seen.report.failures.items()
    assert (cause.partition(":")[0], count, seen.report.fatal, seen.status) == ("ValidationError", 2, None, "failure")


def test_a_failed_sample_is_reported_with_its_tokens_and_cause(sample):
    [unscored] = sample(outputs=[{"reward_score": float("nan")}]).report.failed
    assert (unscored.uid, unscored.whole, len(unscored.samples)) == ("u", True, 2)
    assert (unscored.samples[0].why, unscored.samples[0].outputs[0][1]) == ("the reward was None or NaN", [5, 6, 7])
    [crashed] = sample(outputs=[{"num_turns": "many"}]).report.failed
    assert crashed.samples[0].why.startswith("ValidationError") and crashed.samples[0].outputs == []

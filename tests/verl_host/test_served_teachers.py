"""A sample's route under verl's teacher servers and with no reward, through verl's own client and with no Ray."""

from types import SimpleNamespace

import pytest
from verl.workers.rollout.replica import TokenOutput
from verl_host.test_agent_loop import model_flags, sample  # noqa: F401

from grpo_plugins.hosts.verl.rollout.worker import SamplingWorker

SERVERS = "distillation.enabled=true distillation.nnodes=1 distillation.n_gpus_per_node=2 " + " ".join(
    f"+distillation.teacher_models.{name}={{key:{name},model_path:{name},num_replicas:1,"
    "inference:{name:vllm,tensor_model_parallel_size:1}}"
    for name in ("math", "code")
)


@pytest.fixture
def taught(sample, monkeypatch):  # noqa: F811
    """The teacher of `math` gives token n the log-prob -n, and that of `code` ten times as much."""

    def client(scale):
        async def generate(prompt_ids, **_):
            following = [*prompt_ids[1:], 0]
            fields = {"prompt_ids": [[n] for n in following], "prompt_logprobs": [[-scale * n] for n in following]}
            return TokenOutput(token_ids=[1], extra_fields=fields)

        return SimpleNamespace(generate=generate)

    build, teachers = SamplingWorker.__init__, {"math": client(1.0), "code": client(10.0)}
    monkeypatch.setattr(SamplingWorker, "__init__", lambda self, a, b, _, d: build(self, a, b, teachers, d))
    return lambda **columns: sample(SERVERS, recipe="opd", **columns)


@pytest.mark.parametrize(("source", "scale"), [("math", 1), ("code", 10)])
def test_every_output_of_an_episode_is_scored_by_its_sources_teacher(taught, source, scale):
    seen = taught(data_source=source, outputs=[{}, {}])
    assert (len(seen.rows), seen.scored) == (4, [])
    for fields, _ in seen.rows.values():
        assert fields["teacher_log_probs"].tolist() == [-5 * scale, -6 * scale, -7 * scale]
        assert not fields["rm_scores"].any()


def test_a_source_with_no_teacher_stops_the_run(taught):
    assert "has no teacher" in str(taught(data_source="essays").report.fatal)


def test_opd_still_scores_a_row_that_has_a_reward(sample):  # noqa: F811
    seen = sample(recipe="opd", data_source="openai/gsm8k", reward_model={"ground_truth": "1"})
    assert [fields["rm_scores"].sum() for fields, _ in seen.rows.values()] == [0.5, 0.5]

"""What a method does when the sampler's log-probs are faulty, or far from the learner's."""

import math

import pytest
import torch
from support.plugins import registry_with

from grpo_plugins import ConfigError, Method

READERS = [
    {"rollout_weight_cap": 2},
    *({"corrections": [name]} for name in ("icepop", "sequence_band", "off_policy_mask")),
    {"loss": "divergence_mask"},
    {"loss": "divergence_mask", "options": {"divergence_mask": {"divergence": "kl"}}},
    {"loss": "clipped_weight", "options": {"clipped_weight": {"against": "sampler"}}},
]


def step(method, sampler, advantage=1.0):
    new = torch.tensor([[-1.0, -2.0]], requires_grad=True)
    loss, metrics = method.loss(
        new, new.detach(), torch.tensor([advantage]), torch.ones(1, 2), rollout_log_probs=torch.tensor([sampler])
    )
    loss.backward()
    return (loss.item(), new.grad.tolist()), metrics


@pytest.mark.parametrize("config", READERS, ids=str)
@pytest.mark.parametrize("fault", [math.nan, -math.inf, math.inf, -9999.0])
def test_a_token_that_the_sampler_could_not_score_goes_uncorrected_and_is_counted(config, fault):
    method = Method.from_config(config)
    for advantage in (1.0, -1.0):
        (found, metrics), (wanted, clean) = (step(method, [-1.0, second], advantage) for second in (fault, -2.0))
        assert found == wanted
        assert metrics == clean | {"grpo/bad_sampler_log_prob_share": 0.5}
        assert clean["grpo/bad_sampler_log_prob_share"] == 0


def test_any_corrections_masked_share_is_logged():
    def agreeing_only(tokens):
        return (tokens.rollout_log_probs == tokens.old_log_probs).float()

    registry = registry_with(corrections=[agreeing_only])
    for name, share in {"icepop": 0.5, "sequence_band": 1, "off_policy_mask": 0, "agreeing_only": 0.5}.items():
        method = Method.from_config({"corrections": [name]}, registry=registry)
        assert step(method, [-1.0, -5.0])[1]["grpo/correction_masked_share"] == share


@pytest.mark.parametrize(
    "other_policy", [{"trainer": "colocate_async"}, {"trainer": "separate_async"}, {"samplers": ["multi_temperature"]}]
)
def test_a_band_for_rounding_errors_is_refused_on_rows_from_another_policy(other_policy):
    config = {"corrections": ["sequence_band"]} | other_policy
    with pytest.raises(ConfigError, match=r"throw away most rows.*grpo.options.sequence_band"):
        Method.from_config(config)
    assert Method.from_config(config | {"options": {"sequence_band": {"low": 0.9, "high": 1.1}}}).reads_sampler

"""Each sign on a log that shows it, and on logs that only resemble it."""

import math
import random

import pytest

from grpo_plugins.inspection.signs import CUT_OFF, DRIFT, ENTROPY, MASKED, watched

ACCURACY, PROBLEMS = "val-core/math/acc/mean@1", "grpo/val/math/problems"
HEALTHY = {"grpo/reward": 0.5, "actor/grad_norm": 1.0, ENTROPY: 0.4, DRIFT: 0.004, CUT_OFF: 0.1, MASKED: 0.01}
TIED = {"grpo/tied_share": 1, "grpo/kl": 0.01}
OWN = "grpo/source/code/accuracy", "grpo/source/code/reward"


def signs(before, after, steps=20):
    """The metrics change after step 10."""
    return watched((step, HEALTHY | (before if step <= 10 else after)) for step in range(1, steps + 1)).signs


@pytest.mark.parametrize(
    ("before", "after", "name", "step", "advice"),
    [
        ({ACCURACY: 0.41}, {ACCURACY: 0.0}, "held-out score fell", 11, "from 0.410 at step 1 to 0.000"),
        ({"val-core/x/reward/mean@4": 5}, {"val-core/x/reward/mean@4": -3}, "held-out score fell", 11, "optim.lr"),
        ({}, {"actor/grad_norm": 1e-9}, "no gradient", 18, "easier prompts"),
        ({}, {"actor/grad_norm": 0, "grpo/all_right_share": 1}, "no gradient", 18, "harder prompts"),
        ({}, {"actor/grad_norm": None, "grpo/non_finite_gradient": 1}, "no gradient", 18, "not finite"),
        ({}, TIED, "no gradient", 18, "must differ"),
        ({}, {ENTROPY: 0.001}, "entropy collapsed", 15, "upper clip"),
        ({}, {DRIFT: 0.2}, "sampler drifting", 13, "rollout_weight_cap"),
        ({}, {CUT_OFF: 0.9}, "responses cut off", 13, "data.max_response_length"),
        ({}, {MASKED: 0.7}, "tokens masked", 11, "weight 0 to 70% of the tokens"),
        ({OWN[0]: 0.6, OWN[1]: 0.5}, {OWN[0]: 0.1, OWN[1]: 0.9}, "reward up, accuracy down", 12, "gaming"),
        (
            {ACCURACY: 0.6, PROBLEMS: 5000},
            {ACCURACY: 0.52, PROBLEMS: 5000, "grpo/reward": 0.9},
            "reward up, accuracy down",
            11,
            "held-out accuracy on math fell",
        ),
    ],
)
def test_each_sign_names_its_step_and_what_to_try(before, after, name, step, advice):
    [sign] = signs(before, after)
    assert (sign.name, sign.step, sign.holds) == (name, step, True)
    assert str(sign).startswith(f"WARNING at step {step}: ") and advice in str(sign)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({ACCURACY: 7 / 30, PROBLEMS: 30}, {ACCURACY: 2 / 30, PROBLEMS: 30}),  # a small set's noise
        ({ACCURACY: 0.9, PROBLEMS: 5000}, {ACCURACY: 0.85, PROBLEMS: 5000}),
        ({}, {ENTROPY: 0.001, "grpo/all_right_share": 0.9}),  # the task is learned
        ({}, TIED | {"grpo/gradient_mass/0-20": 1}),  # the estimator learns from ties
        ({}, TIED | {"grpo/reverse_kl": 0.3}),  # a teacher
        ({}, {DRIFT: 0.2, "grpo/reward_by_temperature/0.1": 0.5}),
        ({OWN[0]: 0.6, OWN[1]: 0.6}, {OWN[0]: 0.1, OWN[1]: 0.1}),  # harder prompts
        ({}, dict.fromkeys([*HEALTHY, ACCURACY], math.nan)),
        ({}, dict.fromkeys([*HEALTHY, ACCURACY], "text")),
    ],
)
def test_what_only_resembles_a_sign_gives_none(before, after):
    assert signs(before, after) == []


@pytest.mark.parametrize("problems", [30, 100, 1319])
def test_sampling_noise_on_a_plateau_seldom_gives_one(problems):
    """Half of the problems are always right or always wrong, and the rest are a coin's toss."""
    chance, fired = random.Random(0), 0
    for _ in range(40):
        scores = [0.1 + chance.getrandbits(problems // 2).bit_count() / problems for _ in range(50)]
        fired += bool(watched(enumerate({ACCURACY: score, PROBLEMS: problems} for score in scores)).signs)
    assert fired <= 2


def test_a_sign_that_has_passed_says_so():
    [sign] = signs({CUT_OFF: 0.9}, {})
    assert str(sign).startswith("WARNING at step 3 (last seen at step 10): 90% of the responses")

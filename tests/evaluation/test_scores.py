import json
from itertools import combinations

import numpy as np
import pytest

from grpo_plugins.errors import DataError
from grpo_plugins.evaluation.scores import counts_table, interval, read_generations, score_sources, summary
from grpo_plugins.planning.inputs import read_solve_rates
from grpo_plugins.planning.settings import PlanSettings

OUTCOMES = {"p0": [1, 0, 0, 0, 0, 0], "p1": [0, 1, 1, 0, 1, 0], "p2": [0] * 6}


@pytest.fixture
def generations(tmp_path):
    lines = [
        {"uid": f"{uid}_{draw}_0", "source": "hard" if uid == "p2" else "=easy", "score": 0.5, "acc": right}
        | {"step": 0, "length": 10 * draw, "truncated": draw == 5, "failed": False}
        for uid, outcomes in OUTCOMES.items()
        for draw, right in enumerate(outcomes)
    ]
    lines[-1] |= {"score": 0, "length": 0, "truncated": False, "failed": True}
    (tmp_path / "generations.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return tmp_path / "generations.jsonl"


def test_pass_at_k_is_the_mean_over_every_choice_of_k_responses(generations):
    sources = score_sources(read_generations(generations), 6)
    easy, hard = sources["=easy"], sources["hard"]
    assert list(easy["intervals"]) == ["pass@1", "pass@2", "pass@4", "pass@6", "avg@6", "mean_reward"]
    for k in (1, 2, 4, 6):
        chosen = [any(subset) for uid in ("p0", "p1") for subset in combinations(OUTCOMES[uid], k)]
        assert easy[f"pass@{k}"] == pytest.approx(np.mean(chosen))
    assert [easy[key] for key in ("problems", "avg@6", "mean_length", "truncated_share")] == [2, 1 / 3, 25, 1 / 6]
    assert [hard[key] for key in ("pass@6", "mean_length", "failed_share")] == [0, 20, 1 / 6]
    assert "16.7% of the samples failed" in summary(sources)
    with pytest.raises(DataError, match="has 6 responses, and 8"):
        score_sources(read_generations(generations), 8)


@pytest.mark.parametrize(
    ("scores", "bounds"),
    [([0.5, 0.7, 0.8, 0.9], [0.347, 0.882]), ([5, 7, 8, 9], [4.532, 9.968])],  # 7.25 -+ 3.182 x 1.708 / 2
)
def test_a_reward_with_degrees_gets_its_mean_and_no_pass_at_k(tmp_path, scores, bounds):
    line = {"source": "essays", "length": 1, "truncated": False, "failed": False}
    lines = [line | {"uid": f"p{place}_0_0", "score": score, "acc": score} for place, score in enumerate(scores)]
    (path := tmp_path / "generations.jsonl").write_text("\n".join(map(json.dumps, lines)))
    sources = score_sources(read_generations(path), 1)
    assert sources["essays"]["intervals"]["mean_reward"] == pytest.approx(bounds, abs=1e-3)
    assert f"mean reward   {np.mean(scores):.3f}   95% interval {bounds[0]}" in summary(sources)
    assert "pass@1" not in summary(sources)


def test_plan_reads_both_files(generations, tmp_path):
    (tmp_path / "problems.csv").write_text(counts_table(read_generations(generations)))
    assert "p0,'=easy,1,6" in (tmp_path / "problems.csv").read_text()
    for path in (generations, tmp_path / "problems.csv"):
        assert read_solve_rates(path, PlanSettings()).rates.tolist() == pytest.approx([1 / 6, 1 / 2, 0])


def test_the_interval_of_right_and_wrong_is_agresti_and_coulls():
    # 0 of 30: the centre is 1.92 / 33.84, and the margin is 1.96 x sqrt(0.0568 x 0.9432 / 33.84).
    assert interval(np.zeros(30)) == pytest.approx([0, 0.1347], abs=1e-4)


@pytest.mark.parametrize(("problems", "a", "b"), [(30, 0.1, 2), (30, 0.5, 0.5), (500, 0.4, 0.2)])
def test_the_interval_covers_the_true_mean(problems, a, b):
    random = np.random.default_rng(0)
    shares = random.binomial(8, random.beta(a, b, (1000, problems))) / 8
    bounds = np.array([interval(values) for values in shares])
    assert np.mean((bounds[:, 0] <= a / (a + b)) & (a / (a + b) <= bounds[:, 1])) >= 0.94
    assert ((bounds[:, 0] <= shares.mean(1)) & (shares.mean(1) <= bounds[:, 1])).all()

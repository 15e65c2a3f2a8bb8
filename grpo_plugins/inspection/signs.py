"""The signs that a run is going wrong. Each is read from the metrics alone, so a log gives the same ones later."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from grpo_plugins.core.metrics_log import HELD_OUT
from grpo_plugins.inspection.text import visible

WINDOW = 5
"""The steps over which a noisy metric is averaged."""
IN_A_ROW = 3
IDLE_STEPS = 8
NO_GRADIENT = 1e-6
"""The gradient norm below which there is only the rounding of advantages that are all 0."""
STANDARD_ERRORS = 3
USUAL_PROBLEMS = 50
"""The size assumed for a held-out set where the log lacks it."""

ENTROPY, DRIFT = "grpo/sampled_entropy", "training/rollout_probs_diff_mean"
CUT_OFF, MASKED = "grpo/truncated_share", "grpo/correction_masked_share"
METRICS = (
    f"({ENTROPY}|{DRIFT}|{CUT_OFF}|{MASKED}|actor/(grad_norm|kl_loss)|val-core/.*/mean@.*|grpo/val/.*/problems)$"
    "|grpo/(reward|kl|reverse_kl|tied_share|all_right_share|non_finite_gradient|source/.*/(accuracy|reward))$"
    "|grpo/(gradient_mass|reward_by_temperature|accuracy_by_wording)/"
)
"""A regular expression for the start of the names that the signs read."""
_SOURCE_ACCURACY = re.compile(r"grpo/source/(.+)/accuracy$", re.DOTALL)
_LOWER_RATE = "a lower actor_rollout_ref.actor.optim.lr"
_READ_THEM = "`grpo-plugins show` prints the responses"


@dataclass
class Sign:
    name: str
    message: str
    """What was seen at `step`, and what to try."""
    step: int
    last_step: int
    """The last step at which the sign was seen."""
    holds: bool = True

    def __str__(self) -> str:
        over = "" if self.holds else f" (last seen at step {self.last_step})"
        return visible(f"WARNING at step {self.step}{over}: {self.message}")


class _Point(NamedTuple):
    """An accuracy, with the training reward of that time."""

    accuracy: float
    step: int
    reward: float | None


Verdicts = Iterator[tuple[str, str, str | None]]
"""For each sign that a record can decide: its name, its data source, and its message if it holds."""


class Watch:
    """Takes a run's metrics in the order in which they were logged. A step costs the same however long the run."""

    def __init__(self) -> None:
        self._signs: dict[tuple[str, str], Sign] = {}
        self._values: dict[str, list[float]] = defaultdict(list)
        self._best: dict[str, _Point] = {}
        self._streaks: dict[str, int] = defaultdict(int)

    @property
    def signs(self) -> list[Sign]:
        return list(self._signs.values())

    def see(self, step: int, logged: Mapping[str, Any]) -> list[Sign]:
        """Returns the signs that appear for the first time."""
        data = {
            name: float(value)
            for name, value in logged.items()
            if is_watched(name) and hasattr(value, "__float__") and math.isfinite(value)
        }
        for name in (ENTROPY, "grpo/reward", "grpo/all_right_share"):
            if name in data:
                self._values[name].append(data[name])
        checks = (self._held_out, self._gradient, self._entropy, self._drift, self._cut_off, self._masked, self._gamed)
        new = []
        for name, source, message in (verdict for check in checks for verdict in check(step, data)):
            if sign := self._signs.get((name, source)):
                sign.holds, sign.last_step = bool(message), step if message else sign.last_step
            elif message:
                new.append(self._signs.setdefault((name, source), Sign(name, message, step, step)))
        return new

    def _lasts(self, name: str, holds: bool, steps: int) -> bool:
        self._streaks[name] = self._streaks[name] + 1 if holds else 0
        return self._streaks[name] >= steps

    def _recent(self, name: str) -> float | None:
        values = self._values[name]
        return fmean(values[-WINDOW:]) if len(values) >= WINDOW else None

    def _best_so_far(self, name: str, now: _Point) -> _Point:
        self._best[name] = max(self._best.get(name, now), now, key=lambda point: point.accuracy)
        return self._best[name]

    def _held_out(self, step: int, data: dict[str, float]) -> Verdicts:
        for key, score in data.items():
            if not (match := HELD_OUT.match(key)):
                continue
            source, measure = match[1], "accuracy" if match[2] == "acc" else "reward"
            now = _Point(score, step, self._recent("grpo/reward"))
            problems = data.get(f"grpo/val/{source}/problems", USUAL_PROBLEMS)
            best = self._best_so_far(f"{key} of {problems}", now)  # a run may resume with other problems
            fall = best.accuracy - score
            real = fall > max(0.05, STANDARD_ERRORS * _standard_error(best.accuracy, score, problems))
            fell = f"held-out {measure} on {source} fell from {best.accuracy:.3f} at step {best.step} to {score:.3f}"
            advice = f"Go back to the best checkpoint, and try {_LOWER_RATE}, fewer updates per rollout, or grpo.kl=k3."
            far = real and fall >= 0.2 * abs(best.accuracy)
            yield "held-out score fell", source, f"The {fell}. {advice}" if far else None
            if measure == "accuracy" and now.reward is not None:
                before = fmean(self._values["grpo/reward"][:WINDOW]) if best.reward is None else best.reward
                gamed = real and _rose(before, now.reward)
                yield "reward up, accuracy down", key, _gamed(before, now.reward, fell) if gamed else None

    def _gamed(self, step: int, data: dict[str, float]) -> Verdicts:
        for key in data:
            if not (match := _SOURCE_ACCURACY.match(key)) or (paid := f"grpo/source/{match[1]}/reward") not in data:
                continue
            for name in (key, paid):
                self._values[name].append(data[name])
            accuracy, reward = self._recent(key), self._recent(paid)
            if accuracy is None or reward is None:
                continue
            now = _Point(accuracy, step, reward)
            best = self._best_so_far(key, now)
            before = best.reward or 0.0
            gamed = best.accuracy - accuracy >= 0.15 and _rose(before, reward)
            fell = f"accuracy on {match[1]} fell from {best.accuracy:.3f} at step {best.step} to {accuracy:.3f}"
            yield "reward up, accuracy down", key, _gamed(before, reward, fell) if gamed else None

    def _gradient(self, step: int, data: dict[str, float]) -> Verdicts:
        not_finite = data.get("grpo/non_finite_gradient")
        if "actor/grad_norm" not in data and not not_finite:
            return
        # A KL term keeps the norm above 0. A teacher's gradient needs no advantages.
        only_kl = (
            data.keys() & {"grpo/kl", "actor/kl_loss"}
            and data.get("grpo/tied_share") == 1
            and not any(name.startswith(("grpo/gradient_mass/", "grpo/reverse_kl")) for name in data)
        )
        if not_finite:
            cause = f"It is not finite. Try {_LOWER_RATE}."
        elif data.get("grpo/all_right_share", 0) > 0.5:
            cause = "Most groups are all right. Stop here, or train on harder prompts."
        else:
            cause = (
                f"Rewards must differ within a group. Check the reward ({_READ_THEM}), and try easier prompts or a "
                "larger actor_rollout_ref.rollout.n."
            )
        idle = self._lasts("idle", bool(not_finite or only_kl or data["actor/grad_norm"] < NO_GRADIENT), IDLE_STEPS)
        message = f"The rewards gave no gradient in the last {IDLE_STEPS} steps. {cause}"
        yield "no gradient", "", message if idle else None

    def _entropy(self, step: int, data: dict[str, float]) -> Verdicts:
        if ENTROPY not in data or (now := self._recent(ENTROPY)) is None:
            return
        first = self._values[ENTROPY][0]
        # A model that has learned its task is rightly sure of its answers.
        collapsed = now < 0.1 * first and (self._recent("grpo/all_right_share") or 0) < 0.75
        message = (
            f"Entropy fell from {first:.3g} at the start to {now:.3g} with the task unsolved, so the model has stopped "
            f"exploring. Try {_LOWER_RATE}, a higher upper clip as in the recipe dapo, or grpo.kl=k3."
        )
        yield "entropy collapsed", "", message if collapsed else None

    def _drift(self, step: int, data: dict[str, float]) -> Verdicts:
        # A sampler that rewords the prompt or changes the temperature is meant to differ from the learner.
        edited = any(name.startswith(("grpo/reward_by_temperature/", "grpo/accuracy_by_wording/")) for name in data)
        if DRIFT in data and not edited:
            message = (
                f"The sampler and the learner differ by {data[DRIFT]:.3f} in a token's probability, on average. Give "
                "both the same dtype, allow an asynchronous run less staleness, or set grpo.rollout_weight_cap=2."
            )
            yield "sampler drifting", "", message if self._lasts(DRIFT, data[DRIFT] > 0.03, IN_A_ROW) else None

    def _cut_off(self, step: int, data: dict[str, float]) -> Verdicts:
        if CUT_OFF in data:
            message = (
                f"{data[CUT_OFF]:.0%} of the responses are cut off at the length limit. Raise "
                f"data.max_response_length, unless the model is repeating itself: {_READ_THEM}."
            )
            yield "responses cut off", "", message if self._lasts(CUT_OFF, data[CUT_OFF] > 0.5, IN_A_ROW) else None

    def _masked(self, step: int, data: dict[str, float]) -> Verdicts:
        if MASKED in data:
            message = (
                f"grpo.corrections gave weight 0 to {data[MASKED]:.0%} of the tokens, so most of the batch taught "
                "nothing. Widen their bounds in grpo.options, or use grpo.rollout_weight_cap in their place."
            )
            yield "tokens masked", "", message if data[MASKED] > 0.5 else None


@cache
def is_watched(name: str) -> bool:
    return bool(re.match(METRICS, name))


def watched(records: Iterable[tuple[int, Mapping[str, Any]]]) -> Watch:
    watch = Watch()
    for step, data in records:
        watch.see(step, data)
    return watch


def _standard_error(first: float, second: float, problems: float) -> float:
    """Return the standard error of the difference between two accuracies.

    A reward outside 0 to 1 is taken to vary as much as its size allows.
    """
    if not (0 <= first <= 1 and 0 <= second <= 1):
        return max(abs(first), abs(second), 1) * math.sqrt(2 / max(problems, 1))
    return math.sqrt((first * (1 - first) + second * (1 - second)) / max(problems, 1))


def _rose(before: float, now: float) -> bool:
    return now - before >= 0.1 * max(abs(before), 0.5)


def _gamed(before: float, now: float, fell: str) -> str:
    return (
        f"The reward rose from {before:.3f} to {now:.3f} while {fell}. The model may be gaming the reward: "
        f"{_READ_THEM}. If they are honest, it is overfitting, and needs more data."
    )

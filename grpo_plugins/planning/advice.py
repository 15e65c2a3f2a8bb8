"""What each group size would give and cost on a set of prompts, and which to choose."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from grpo_plugins import theory
from grpo_plugins.planning.beta_fit import BetaFit
from grpo_plugins.planning.settings import MAX_GROUP_SIZE, PlanSettings
from grpo_plugins.planning.solve_rates import SolveRates

REFERENCE_RATES = (0.5, 0.3, 0.1, 0.05)
REFERENCE_FIDELITIES = (0.9, 0.95, 0.99)
_BINS_PER_OCTAVE = 1024
# So that a few failed samples do not cost a whole row its unbiased figure.
_MOST_SHORT_OF_TRIES = 0.01
# The measured rates alone decide on a group size only if their tries would fill this many such groups.
_ENOUGH_GROUPS = 2


def advise(found: SolveRates, settings: PlanSettings) -> dict[str, Any]:
    """The whole plan, as `--json` prints it. A figure that does not exist is None."""
    population, sizes = _Population(found, settings.fidelity), sorted(set(settings.group_sizes))
    recommended, least, reason = _recommendation(population, sizes, settings.fidelity)
    return {
        "source": found.source,
        "prompts": population.prompts,
        "tries": None if found.tries is None else {"min": int(found.tries.min()), "max": int(found.tries.max())},
        "mean_solve_rate": float(np.average(found.rates, weights=found.prompts)),
        "never_solved": float(np.average(found.rates == 0, weights=found.prompts)),
        "always_solved": float(np.average(found.rates == 1, weights=found.prompts)),
        "rows": [population.row(size) for size in sizes],
        "target_fidelity": settings.fidelity,
        "recommended_group_size": recommended,
        "min_group_size": least,
        "reason": reason,
        "notes": [_bias_note(found), *found.notes],
        "group_size_table": [
            {"solve_rate": p, "fidelity": f, "exact": theory.min_group_size(p, f), "law": theory.law_group_size(p, f)}
            for p, f in product(REFERENCE_RATES, REFERENCE_FIDELITIES)
        ],
    }


class _Population:
    """The prompts in bins, so that the work for a group size does not grow with their number."""

    def __init__(self, found: SolveRates, target: float) -> None:
        self.prompts = int(found.prompts.sum())
        shares = found.prompts / self.prompts
        # Every figure is the same for p and 1 - p. A bin spans 0.07% of its rate and stands at its prompts' mean.
        rare = np.minimum(found.rates, 1 - found.rates)
        with np.errstate(divide="ignore"):
            _, bins = np.unique(np.round(np.log2(rare) * _BINS_PER_OCTAVE), return_inverse=True)
        self._shares = np.bincount(bins, shares)
        self._rates = np.bincount(bins, shares * rare) / self._shares
        self.full_gradient = float(self._shares @ theory.gradient_mass(self._rates))
        self._outcomes, self.fit = None, None
        if found.tries is not None:
            right = np.round(found.rates * found.tries).astype(np.int64)
            base = theory.MAX_TRIES + 1  # so that one number holds both the tries and the right answers
            keys, bins = np.unique(found.tries.astype(np.int64) * base + right, return_inverse=True)
            self._outcomes = *np.divmod(keys, base), np.bincount(bins, shares)
            mixed = self.full_gradient and (right % found.tries).any()
            if mixed and shares @ found.tries < _ENOUGH_GROUPS * _smallest_size(self.fidelity, target):
                self.fit = BetaFit(right / found.tries, found.tries, found.prompts)

    def fidelity(self, size: int) -> float:
        return float(self._shares @ theory.expected_gradient(self._rates, size)) / self.full_gradient

    def cautious_fidelity(self, size: int) -> float:
        return min(self.fidelity(size), self.fit.fidelity(size)) if self.fit else self.fidelity(size)

    def row(self, size: int) -> dict[str, Any]:
        mixed = min(float(self._shares @ theory.mixed_rate(self._rates, size)), 1.0)
        affordable = mixed > 1e-300
        return {
            "group_size": size,
            "silent_rate": 1 - mixed,
            "unbiased_silent_rate": self._unbiased_silent_rate(size),
            "fidelity": self.fidelity(size) if self.full_gradient else None,
            "fitted_fidelity": self.fit.fidelity(size) if self.fit else None,
            "baseline_error": float(self._shares @ theory.baseline_variance(self._rates, size)) ** 0.5,
            "rollouts": size * self.prompts,
            "rollouts_per_mixed_group": size / mixed if affordable else None,
            "dapo_oversampling": 1 / mixed if affordable else None,
        }

    def _unbiased_silent_rate(self, size: int) -> float | None:
        if self._outcomes is None:
            return None
        tries, right, shares = self._outcomes
        if shares[tries < size].sum() > _MOST_SHORT_OF_TRIES:
            return None
        return min(float(shares @ theory.unbiased_silent_rate(tries, right, np.minimum(size, tries))), 1.0)


def _smallest_size(fidelity: Callable[[int], float], target: float) -> int:
    """Return the smallest size that reaches the target, or one above MAX_GROUP_SIZE if none does."""
    # The slack lets a size whose fidelity equals the target count, whatever the rounding.
    return 2 + bisect_left(range(2, MAX_GROUP_SIZE + 1), target - 1e-12, key=fidelity)


def _recommendation(population: _Population, sizes: list[int], target: float) -> tuple[int | None, int | None, str]:
    """The size to choose, the smallest size of all that reaches the target, and the reason."""
    if not population.full_gradient:
        return None, None, "Every prompt is always or never solved, so no group size gives a gradient."
    fidelity, goal = population.cautious_fidelity, f"{100 * target:.10g}% fidelity"
    least = _smallest_size(fidelity, target)
    if least > MAX_GROUP_SIZE:
        best = f"{MAX_GROUP_SIZE} gives {fidelity(MAX_GROUP_SIZE):.2%}"
        return None, None, f"No group size reaches {goal}: {best}. Lower --fidelity, or change the prompts."
    size = next((size for size in sizes if size >= least), least)
    reason = (
        f"It is the smallest {'listed size' if size in sizes else 'size'} that reaches {goal}: it gives "
        f"{fidelity(size):.1%} of the gradient of an unlimited group."
    )
    if least < size:
        reason += f" The smallest size of all to reach it is {least}."
    if population.fit and (plug_in := _smallest_size(population.fidelity, target)) < least:
        reason += (
            " The tries are too few to show the hardest prompts, so this rests on the fitted fidelity, which assumes "
            f"that the true rates follow a Beta distribution. The measured rates alone would ask for {plug_in}."
        )
    return size, least, reason


def _bias_note(found: SolveRates) -> str:
    if found.tries is None:
        return "The rates are taken as exact. If they come from few tries, the figures are biased: pass --tries."
    return (
        f"Rates measured from {found.tries.mean():.0f} tries give biased figures: the tied share and the oversampling "
        "are too high, and the baseline error is too low. Rarely solved prompts pass for never solved, which tends to "
        "flatter the fidelity. An unbiased tied share exists only for a G up to the number of tries."
    )

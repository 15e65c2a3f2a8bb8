"""The fidelity of prompts whose true solve rates follow a Beta distribution, fitted to their measured ones.

With n tries no measured rate lies between 0 and 1/n, yet those prompts are the ones that need a large group.
"""

from math import exp, lgamma

import numpy as np

from grpo_plugins import theory


class BetaFit:
    """A Beta distribution, fitted by moments from the unbiased estimates of E[p] and E[p(1-p)].

    Some rate must be above 0 and below 1.
    """

    def __init__(self, rates: np.ndarray, tries: np.ndarray, prompts: np.ndarray) -> None:
        self._mean = float(np.average(rates, weights=prompts))
        within = float(np.average(rates * (1 - rates) * tries / (tries - 1), weights=prompts))
        between = self._mean * (1 - self._mean) - within
        # Rates that vary no more than chance makes them are one rate.
        self._concentration = within / between if between > 1e-8 * within else None

    def fidelity(self, size: int) -> float:
        if self._concentration is None:
            return theory.fidelity(self._mean, size)
        a, b = self._mean * self._concentration, (1 - self._mean) * self._concentration
        k = np.arange(size)
        # The beta-binomial chances of 0 to G right, each from the one before.
        logs = np.append(0, np.log((size - k) * (a + k) / ((k + 1) * (b + (size - 1 - k)))).cumsum())
        gradient = np.average(theory.group_std(np.arange(size + 1), size), weights=np.exp(logs - logs.max()))
        limit = exp(lgamma(a + 0.5) - lgamma(a) + lgamma(b + 0.5) - lgamma(b)) / (a + b)  # E[sqrt(p(1-p))]
        return float(gradient) / limit

"""What counts as solved, and which pass@k are reported. Training and `eval` agree on both."""

from grpo_plugins.api.groups import TIE_SPREAD


def solved(score: float) -> bool:
    return bool(score >= 1 - TIE_SPREAD)


def reported_ks(tries: int) -> list[int]:
    """The k of pass@k: 1, 2, 4, ... and `tries` itself."""
    return sorted({min(2**power, tries) for power in range(tries.bit_length() + 1)} - {0})

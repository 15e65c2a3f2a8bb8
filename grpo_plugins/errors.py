"""The errors that bad input raises. The command line shows them without a traceback."""

import difflib
from collections.abc import Iterable


class GrpoError(Exception):
    """Something that the user can fix; the message says what."""

    @property
    def problems(self) -> list[str]:
        """One entry for each problem of an error from `raise_all`."""
        heading, *listed = str(self).split("\n- ")
        return listed if heading == f"{len(listed)} problems:" else [str(self)]


class ConfigError(GrpoError):
    """A recipe, option or host setting is wrong."""


class PluginError(GrpoError):
    """A plugin cannot be loaded, or broke its contract."""


class DataError(GrpoError):
    """Rewards, tensors or a data file are unusable."""


class RunFailed(GrpoError):
    """The host's process ended with an error. `status` is what the command should exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the near matches of a misspelled name, or with every name if none is near."""
    names = sorted(known)
    if near := difflib.get_close_matches(name.lower(), names):
        near.sort(key=lambda match: sorted(match) != sorted(name.lower()))  # two swapped letters are likeliest
        return f"Did you mean {' or '.join(near)}?"
    return f"Choose from: {', '.join(names)}." if names else "There are none."


def raise_all(problems: list[str], error: type[GrpoError] = ConfigError) -> None:
    """Report every problem in one error, so that one edit can fix them all."""
    if len(problems) == 1:
        raise error(problems[0])
    if problems:
        raise error("\n".join([f"{len(problems)} problems:", *(f"- {problem}" for problem in problems)]))

"""Keeps apart the scores that were measured in different ways, and names each group by what sets it apart."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_plugins import provenance
from grpo_plugins.report.arms import Arm
from grpo_plugins.report.evaluations import Evaluation
from grpo_plugins.report.runs import Run
from grpo_plugins.report.settings import as_text, short_digest

Conditions = Mapping[str, Any]
LONGEST_VALUE = 32


def _keys(*names: str) -> str:
    """Return a pattern for these keys and those below them. A star in a name stands for any one part of a key."""
    return rf"({'|'.join(map(re.escape, names))})(\..*)?".replace(r"\*", "[^.]+")


REWARD = re.compile(_keys(*provenance.REWARD, provenance.SOURCE_WEIGHTS))
"""The settings that decide what a reward means."""
VALIDATION = re.compile(
    r".*\.val_(kwargs\.(?!n$).*|files|max_samples)|"
    + _keys(*provenance.REWARD, *provenance.PROMPTING, "actor_rollout_ref.rollout.response_length")
)
"""The settings that decide what a held-out score means."""


def qualified(source: str, difference: str) -> str:
    return f"{source} [{difference}]" if difference else source


def separate_evaluations(evaluations: Sequence[Evaluation]) -> list[str]:
    """Rename each source that was evaluated in several ways, so that each way is a benchmark. Returns notes."""
    by_source = defaultdict(list)
    for evaluation in evaluations:
        for source, scores in evaluation.sources.items():
            scores.benchmark = source
            by_source[source].append(evaluation)
    notes = []
    for source, members in by_source.items():
        conditions = [evaluation.conditions(source) for evaluation in members]
        if not (keys := _telling_keys(conditions)):
            continue
        for evaluation, values in zip(members, conditions, strict=True):
            evaluation.sources[qualified(source, _describe(values, keys))] = evaluation.sources.pop(source)
        notes.append(
            f"The evaluations on {source} differ in {', '.join(map(_short, keys))}, so they are shown apart and not "
            "compared. Evaluate again with the same options, or evaluate the folder that holds the runs."
        )
    return notes


def alike_runs(arms: Sequence[Arm], settings: re.Pattern[str]) -> dict[str, list[Run]]:
    """Group the arms' runs by these settings, under a few words on each group. One group needs no words.

    A bare log has no settings. It joins the others if they all agree.
    """
    known = {arm: _chosen(arm, settings) for arm in arms if arm.settings}
    keys = _telling_keys(list(known.values()))
    groups: dict[str, list[Run]] = defaultdict(list)
    for arm in arms:
        groups[_describe(known[arm], keys) if arm in known else "settings unknown" if keys else ""] += arm.runs
    return groups


def validation_notes(arms: Sequence[Arm]) -> list[str]:
    validated = [arm for arm in arms if arm.settings and any(run.held_out or run.pass_at_k for run in arm.runs)]
    if not (keys := [_short(key) for key in _differing([_chosen(arm, VALIDATION) for arm in validated])]):
        return []
    return [
        f"These arms were not validated alike. They differ in {', '.join(keys)}. Evaluate their folder to compare them."
    ]


def _chosen(arm: Arm, settings: re.Pattern[str]) -> Conditions:
    values = arm.settings.values if arm.settings else {}
    return {key: value for key, value in values.items() if settings.fullmatch(key)}


def _differing(every: Sequence[Conditions]) -> list[str]:
    keys = dict.fromkeys(key for conditions in every for key in conditions)
    return [key for key in keys if any(conditions.get(key) != every[0].get(key) for conditions in every)]


def _telling_keys(every: Sequence[Conditions]) -> list[str]:
    """Return the keys that differ, less those that tell no more groups apart than the keys before them."""
    keys: list[str] = []
    groups = 1
    for key in _differing(every):
        if (count := len({_describe(conditions, [*keys, key]) for conditions in every})) > groups:
            keys, groups = [*keys, key], count
    return keys


def _describe(conditions: Conditions, keys: Sequence[str]) -> str:
    return ", ".join(f"{_short(key)}={_shown(conditions.get(key))}" for key in keys)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = " ".join(f"{name}:{as_text(each)}" for name, each in sorted(value.items()))
    text = "none" if value is None else as_text(value)
    return text if len(text) <= LONGEST_VALUE else f"#{short_digest(text)}"


def _short(key: str) -> str:
    return key.removeprefix("actor_rollout_ref.").removeprefix("rollout.").replace(".custom_reward_function", "")

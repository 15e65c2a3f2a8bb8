"""Chooses the groups that a step stores, and gathers them from where each one ends.

A group is read from TransferQueue when the learner has its advantages, or just before the buffer drops it. Failed
samples never get there, so the rollout workers report them.
"""

import logging
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf
from transfer_queue import KVBatchMeta

from grpo_plugins.core.estimation import Estimate
from grpo_plugins.credentials import Secrets
from grpo_plugins.dotted import flatten
from grpo_plugins.hosts.common.outcomes import UNSCORED, tied_at
from grpo_plugins.hosts.verl.rollout.report import FailedSamples
from grpo_plugins.hosts.verl.samples.episodes import Output, episode_row, prompt_text
from grpo_plugins.hosts.verl.stored_rows import StoredRows, split_key
from grpo_plugins.inspection.samples import Group, Kind, Row, fitted, set_aside_after, write_step

GROUPS = 6
STEP_BYTES = 256 << 10
FIELDS = ("prompts", "responses", "loss_mask", "response_mask", "rm_scores", "extra_fields", "raw_prompt")

Fate = tuple[str, str | None]
"""A row's status, and the reason for it."""

log = logging.getLogger(__name__)


@contextmanager
def _never_fatal() -> Iterator[None]:
    """Keep the run going: a step is sound without its samples."""
    try:
        yield
    except Exception:
        log.exception("Some of this step's samples could not be stored")


@dataclass
class Candidate:
    uid: str
    source: str
    kind: Kind
    rows: dict[str, tuple[dict, Fate]]
    """By its key in TransferQueue, each row's tag and fate."""
    learned_from: bool = False
    episodes: list[Row] | None = None
    """The group's episodes, or None until it has been chosen and read."""


class Recorder:
    def __init__(self, config: DictConfig, tokenizer: Any, end_tokens: Sequence[int], resumed_step: int) -> None:
        self._folder = Path(config.run_dir or ".").expanduser()
        self._on, self._all = bool(config.run_dir) and config.store_samples != "none", config.store_samples == "all"
        self._tokenizer, self._end_tokens = tokenizer, end_tokens
        self._budget = config.actor_rollout_ref.rollout.response_length
        self._secrets = Secrets(os.environ, flatten(OmegaConf.to_container(config)))
        self._chosen: list[Candidate] = []
        self._failed: dict[str, FailedSamples] = {}
        """The failed samples, by uid.

        Under an asynchronous trainer the rest of the group may arrive some steps later.
        """
        self._ended: set[str] = set()
        if config.run_dir and not config.trainer.get("val_only"):
            set_aside_after(self._folder, resumed_step)

    def add_failed(self, groups: Iterable[FailedSamples]) -> None:
        for group in groups if self._on else ():
            self._failed[group.uid] = group
            if group.whole:
                self._offer([Candidate(group.uid, group.source, "failed", {}, episodes=[])])

    @_never_fatal()
    def add_learned(self, batch: KVBatchMeta, rewards: torch.Tensor, estimate: Estimate) -> None:
        """Add the learner's groups, once their advantages are stored. All three arguments are in one order."""
        if not self._on:
            return
        flags = (each.tolist() for each in (rewards, estimate.rewarded, estimate.scored, estimate.muted))
        fates = [_fate(estimate.set_aside_by.get(place), *row) for place, row in enumerate(zip(*flags, strict=True))]
        candidates = self._candidates(batch, fates, learned_from=True)
        by_key = dict(zip(batch.keys, rewards.tolist(), strict=True))
        for group in candidates:
            statuses = {status for _, (status, _) in group.rows.values()}
            if "failed" in statuses or group.uid in self._failed:
                group.kind = "failed"
            elif statuses != {"trained"}:
                group.kind = "muted"
            else:
                group.kind = "mixed" if tied_at([by_key[key] for key in group.rows]) is None else "tied"
        self._offer(candidates)

    @_never_fatal()
    def add_dropped(self, reasons: Mapping[str, str], tags: Mapping[str, dict]) -> None:
        """Add groups that were dropped.

        `reasons` is by uid, and `tags` has at least those groups' rows, which are about to be cleared.
        """
        if not self._on:
            return
        self._ended.update(reasons)
        if not self._all and sum(group.kind == "dropped" for group in self._chosen) >= GROUPS // 2:
            return
        if keys := sorted(key for key in tags if key.partition("_")[0] in reasons and key not in reasons):
            batch = KVBatchMeta(keys=keys, tags=[tags[key] for key in keys], partition_id="train")
            fates: list[Fate] = [("dropped", reasons[split_key(key)[0]]) for key in keys]
            self._offer(self._candidates(batch, fates, learned_from=False))

    @_never_fatal()
    def write(self, step: int) -> None:
        chosen, self._chosen = [group for group in self._chosen if group.episodes is not None], []
        groups = [self._group(candidate, step).with_texts(self._secrets.hidden_in) for candidate in chosen]
        self._failed = {uid: group for uid, group in self._failed.items() if uid not in self._ended}
        self._ended = set()
        if groups:
            write_step(self._folder, step, groups if self._all else fitted(groups, STEP_BYTES))

    def _candidates(self, batch: KVBatchMeta, fates: Sequence[Fate], learned_from: bool) -> list[Candidate]:
        rows: dict[str, dict[str, tuple[dict, Fate]]] = defaultdict(dict)
        for key, tag, fate in zip(batch.keys, batch.tags, fates, strict=True):
            rows[split_key(key)[0]][key] = tag, fate
        firsts = _stored(dict(next(iter(group.items())) for group in rows.values()))
        data = firsts.fetch("data_source")
        sources = list(data["data_source"]) if "data_source" in data else ["unknown"] * len(rows)
        return [
            Candidate(uid, str(source), "dropped", rows[uid], learned_from)
            for uid, source in zip(firsts.uids, sources, strict=True)
        ]

    def _offer(self, candidates: list[Candidate]) -> None:
        self._ended.update(group.uid for group in candidates)
        self._chosen = self._chosen + candidates if self._all else choose(self._chosen + candidates)
        chosen = {group.uid for group in self._chosen}
        if unread := {group.uid: group for group in candidates if group.uid in chosen and group.episodes is None}:
            self._read(unread)

    def _read(self, groups: Mapping[str, Candidate]) -> None:
        """Read these groups in one request. They come from one batch, so either all have advantages or none has."""
        rows = {key: row for group in groups.values() for key, row in group.rows.items()}
        stored = _stored(rows)
        learned = all(group.learned_from for group in groups.values())
        data = stored.fetch(*FIELDS, *(["advantages"] if learned else []))
        fields = {name: _per_row(data[name]) for name in (*FIELDS, "advantages") if name in data}
        truncated = stored.truncated(self._budget, self._end_tokens).tolist()
        episodes = defaultdict(list)
        for place, episode in enumerate(zip(stored.uids, stored.draws, strict=True)):
            episodes[episode].append(place)
        for group in groups.values():
            group.episodes = []
        for (uid, number), places in episodes.items():
            last = places[-1]
            status, why = rows[stored.batch.keys[last]][1]
            # A reward model on the learner's GPUs has not scored a group that is dropped.
            reward = float(f"{fields['rm_scores'][last].sum():.7g}") if "rm_scores" in fields else math.nan
            row = episode_row(
                self._tokenizer,
                [_output(fields, place) for place in places],
                _reward_parts([fields["extra_fields"][place] for place in places]),
                number=number,
                status=status,
                why=why,
                prompt=prompt_text(fields["raw_prompt"][last]),
                reward=reward if math.isfinite(reward) else None,
                truncated=any(truncated[place] for place in places),
            )
            groups[uid].episodes = [*(groups[uid].episodes or []), row]

    def _group(self, candidate: Candidate, step: int) -> Group:
        rows = list(candidate.episodes or [])
        for sample in self._failed[candidate.uid].samples if candidate.uid in self._failed else ():
            outputs = [Output(*map(np.asarray, output)) for output in sample.outputs]
            known = {"number": sample.number, "why": sample.why, "prompt": prompt_text(sample.messages)}
            rows.append(episode_row(self._tokenizer, outputs, sample.reported, status="failed", **known))
        prompt = min(rows, key=lambda row: row.number).prompt
        rows.sort(key=lambda row: (row.status != "failed", row.number))
        for row in rows:
            row.prompt = None if row.prompt == prompt else row.prompt
        return Group(step=step, source=candidate.source, kind=candidate.kind, prompt=prompt or "", rows=rows)


def choose(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Choose the groups to store: each kind in turn, from the source that has had the fewest.

    Among equals the earliest is taken.
    """
    order = {kind: place for place, kind in enumerate(get_args(Kind))}
    kinds, sources = Counter[str](), Counter[str]()
    left, chosen = list(candidates), list[Candidate]()
    while left and len(chosen) < GROUPS:
        ranks = [(kinds[group.kind], order[group.kind], sources[group.source]) for group in left]
        chosen.append(group := left.pop(ranks.index(min(ranks))))
        kinds[group.kind] += 1
        sources[group.source] += 1
    return chosen


def _fate(plugin: str | None, reward: float, rewarded: bool, scored: bool, muted: bool) -> Fate:
    if math.isnan(reward):
        return "failed", UNSCORED
    if not rewarded:
        return "dropped", "it has no token to train on: it is empty, or verl's rejection sampling masked it"
    if not scored:
        return "dropped", f"{plugin} dropped it, so it is in neither the baseline nor the loss"
    if muted:
        return "muted", f"{plugin} muted it, so its reward is in the baseline but it has no weight"
    return "trained", None


def _stored(rows: Mapping[str, tuple[dict, Fate]]) -> StoredRows:
    return StoredRows(KVBatchMeta(keys=list(rows), tags=[tag for tag, _ in rows.values()], partition_id="train"))


def _per_row(column: Any) -> list[Any]:
    if not getattr(column, "is_nested", False):
        return list(column)
    return np.split(column.values().numpy(), column.offsets()[1:-1].tolist())


def _reward_parts(outputs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the reward function's result, with any rewards that the agent loop gave each turn."""
    by_turn = {
        name: [value for output in outputs if output.get(name) is not None for value in np.ravel(output[name]).tolist()]
        for name in ("turn_reward", "turn_tool_reward")
    }
    return {name: values for name, values in by_turn.items() if values} | (outputs[-1].get("reward_extra_info") or {})


def _output(fields: Mapping[str, list], place: int) -> Output:
    advantages = None
    if "advantages" in fields:
        advantages = np.where(fields["response_mask"][place], fields["advantages"][place], np.nan)
    return Output(fields["prompts"][place], fields["responses"][place], fields["loss_mask"][place], advantages)

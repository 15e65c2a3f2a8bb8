"""Faults in the data that would otherwise show only in mid-run, or never."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from verl.utils.reward_score import resolve_reward_preset

from grpo_plugins.api.draws import Prompt
from grpo_plugins.core.method import Method
from grpo_plugins.data.instructions import other_format_asked
from grpo_plugins.data.overlap import Problem, overlap_lines
from grpo_plugins.data.unanswerable import reference_flaw
from grpo_plugins.errors import DataError, raise_all, suggest
from grpo_plugins.hosts.common.outcomes import prompt_columns
from grpo_plugins.hosts.common.rules import column_problems, rewording_problems
from grpo_plugins.hosts.verl.checks.data_files import DataFile, Split
from grpo_plugins.hosts.verl.checks.prompt_lengths import declared_tools, find_long_prompts
from grpo_plugins.hosts.verl.checks.sizes import megatron_warm_up
from grpo_plugins.hosts.verl.reward_plugins import OUR_REWARDS as OUR_REWARDS
from grpo_plugins.hosts.verl.reward_plugins import selected_reward
from grpo_plugins.hosts.verl.rollout.prompts import prompt_fits, prompt_length
from grpo_plugins.hosts.verl.settings import CUT_PARTS, ROLLOUT, get, method_of
from grpo_plugins.hosts.verl.sources.dataset import with_source
from grpo_plugins.hosts.verl.sources.rewards import config_of_source, has_reward

SAMPLE_ROWS = 250_000
"""The most rows that a quick review reads of one split."""
SAMPLE_CHARACTERS = 30_000_000
"""The most training text in which a quick review looks for validation problems: about three seconds' work."""


def our_reward(config: DictConfig) -> str | None:
    """The name of the run's reward, if it is a plugin."""
    reward = selected_reward(config)
    return reward.name if reward else None


def require_reward_extra(config: DictConfig) -> None:
    """Raise GrpoError unless the run's reward plugin can work on this machine."""
    if reward := selected_reward(config):
        reward.check()


def scored_from_data(config: DictConfig, file: DataFile) -> bool:
    """Whether the reward is a function of one response and its row. An agent loop or a model may score otherwise."""
    own_loop = (
        get(config, f"{ROLLOUT}.agent.default_agent_loop") != "single_turn_agent" or "agent_name" in file.first_row
    )
    return not own_loop and not config.reward.reward_model.enable and config.reward.reward_manager.source == "register"


def calls_reward(config: DictConfig, file: DataFile) -> bool:
    """Whether the run will call such a function on this file. A method that needs no reward may have none."""
    wanted = has_reward(config, with_source(file.first_row, file.source)) or method_of(config).needs_reward
    return wanted and scored_from_data(config, file)


class DataReview:
    """Checks the data, and raises DataError for a fault.

    With `quick`, the work is bounded, and the summary says what was left out.
    """

    def __init__(self, config: DictConfig, method: Method, tokenizer: Any, quick: bool) -> None:
        self._config, self._method, self._tokenizer, self._quick = config, method, tokenizer, quick

    def of(self, split: Split) -> str:
        config, training = self._config, split.training
        notes = [f"{name} is not on this machine, and was not read" for name in split.elsewhere]
        if split.files:
            for file in split.files:
                self._check_columns(file, training)
            parts = list(self._by_reward(split))
            for review, part in parts:
                review._check_answer_format(part)
                review._check_code_is_isolated(part)
            rows = sum(file.length for file in split.files)
            dropped, lengths = self._check_lengths(split)
            notes = [f"{rows:,} rows", lengths, *notes]
            if self._quick and rows > SAMPLE_ROWS:
                notes.append(f"only the first {SAMPLE_ROWS:,} rows were read; the run reads all before it starts")
            if not split.elsewhere:
                most = config.data.train_max_samples if training else config.data.val_max_samples
                usable = min(rows - dropped, most if most > 0 else rows)
                raise_all(list(self._count_problems(usable, dropped, training)), DataError)
            for review, part in parts:
                review._check_ground_truths(part)
                notes += review._unanswerable(part)
            if training:
                self._check_rephrasings(split)
        return "; ".join(notes)

    def overlap(self, training: Split, validation: Split) -> str:
        """A warning if the validation data holds problems that are trained on, or an empty text."""
        if self._config.trainer.val_only:
            return ""
        key = self._config.data.prompt_key
        held_out = [
            Problem.of(row, f"{path} ({row.get('data_source')})", key)
            for path, _, row in self._rows(validation, key, "reward_model", "data_source")
        ]
        lines = []

        def trained_on() -> Iterator[Problem]:
            characters = 0
            for count, (path, _, row) in enumerate(self._rows(training, key, "reward_model")):
                if self._quick and characters > SAMPLE_CHARACTERS:
                    lines.append(f"only the first {count:,} training rows were compared; the run compares all")
                    return
                problem = Problem.of(row, path, key)
                characters += len(problem.text)
                yield problem

        if held_out and (shared := overlap_lines(held_out, trained_on())):
            lines.insert(0, f"Warning: validation will overstate the model. {'; '.join(shared)}")
        return "; ".join(lines)

    def _by_reward(self, split: Split) -> Iterator[tuple["DataReview", Split]]:
        """Each source's files, with a review that has its reward as the run's."""
        for source in dict.fromkeys(file.source for file in split.files):
            files = [file for file in split.files if file.source == source]
            if source is None and self._config.sources:
                raise DataError(
                    f"{files[0].path} is in no source, so it has no reward. Name it in a source's val_files."
                )
            config = config_of_source(self._config, source) if source else self._config
            yield DataReview(config, self._method, self._tokenizer, self._quick), replace(split, files=files)

    def _rows(self, split: Split, *columns: str) -> Iterator[tuple[str, int, dict[str, Any]]]:
        rows = ((file.path, number, row) for file in split.files for number, row in enumerate(file.rows(columns)))
        return islice(rows, SAMPLE_ROWS if self._quick else None)

    def _check_columns(self, file: DataFile, training: bool) -> None:
        data, scored = self._config.data, calls_reward(self._config, file)
        for column in [data.prompt_key, "data_source", "reward_model"] if scored else [data.prompt_key]:
            if column not in file.schema.names and not (column == "data_source" and file.source):
                hint = f"Its columns are {', '.join(file.schema.names)}. `grpo-plugins prepare` makes verl's."
                raise DataError(f"{file.path} has no column {column!r}. {hint}")
        fields = file.fields_of("reward_model")
        if file.length and scored and "ground_truth" not in fields:
            raise DataError(f"{file.path}: reward_model has no field 'ground_truth'. {suggest('ground_truth', fields)}")
        if training:
            missing = column_problems(self._method, prompt_columns(file.first_row) or file.schema.names, None)
            raise_all([f"{file.path}: {problem}" for problem in missing], DataError)
            media = [data.get(f"{kind}_key", f"{kind}s") for kind in ("image", "video", "audio")]
            if self._method.declares("rewords") and any(file.first_row.get(key) for key in media):
                raise DataError(f"{file.path} has multimodal prompts, which cannot be rephrased.")
            if self._method.declares("hints") and any(file.first_row.get(key) for key in media):
                raise DataError(f"{file.path} has multimodal prompts, to which a teacher's hint cannot be added.")

    def _check_lengths(self, split: Split) -> tuple[int, str]:
        """How many prompts verl will drop, at least, and a few words on it."""
        data = self._config.data
        limit = (
            data.max_prompt_length if data.filter_overlong_prompts else get(self._config, f"{ROLLOUT}.prompt_length")
        )
        allowed = data.filter_overlong_prompts or data.truncation in CUT_PARTS
        prompts = ((path, number, row[data.prompt_key]) for path, number, row in self._rows(split, data.prompt_key))
        loop = split.files[0].first_row.get("agent_name") or get(self._config, f"{ROLLOUT}.agent.default_agent_loop")
        tools = declared_tools(self._config) if loop == "tool_agent" else []
        found = find_long_prompts(
            prompts, prompt_length(self._config, self._tokenizer, tools), limit, self._quick or allowed
        )
        count = f"at least {found.count:,}" if found.unmeasured else f"{found.count:,}"
        if found.count and not allowed:
            raise DataError(
                f"{split.key}: {count} prompt(s) have more than {limit} tokens, up to {found.longest} ({found.where}). "
                "The run would stop at the first of them. Raise data.max_prompt_length, or drop them with "
                "`data.filter_overlong_prompts=true`."
            )
        fate = "are dropped" if data.filter_overlong_prompts else f"lose their {CUT_PARTS.get(data.truncation)}"
        note = f"{count} over {limit} tokens {fate}" if found.count else f"no prompt found over {limit} tokens"
        if found.unmeasured:
            later = "verl measures" if allowed else "the run first measures"
            note += f" (the longest were tokenised; {later} the other {found.unmeasured:,} that may be over)"
        return found.count if data.filter_overlong_prompts else 0, note

    def _count_problems(self, rows: int, dropped: int, training: bool) -> Iterator[str]:
        config, after = self._config, " once over-long prompts are dropped" if dropped else ""
        data, trainer = config.data, config.trainer
        if training and rows < data.train_batch_size:
            yield f"The training data has {rows} rows{after}, fewer than data.train_batch_size={data.train_batch_size}."
        elif training:
            steps = trainer.total_training_steps or rows // data.train_batch_size * trainer.total_epochs
            yield from megatron_warm_up(config, steps)
        elif not rows:
            yield f"The validation data has no rows{after}, and verl needs one."

    def _check_answer_format(self, split: Split) -> None:
        if our_reward(self._config) != "math":
            return
        key = self._config.data.prompt_key
        for path, number, row in self._rows(split, key):
            if request := other_format_asked(row[key]):
                command = ["grpo-plugins", "prepare", path, "--task", "math"]
                command += ["--out", str(Path(path).with_suffix(".prepared.parquet"))]
                if key != "prompt":
                    command += ["--prompt-column", key]
                if not split.training:
                    command += ["--val-fraction", "0"]
                raise DataError(
                    f"{path}, row {number}: the prompt says {request!r:.200}. The math reward reads only \\boxed{{}}, "
                    f"so a response that obeys would score 0. Replace that instruction with `{shlex.join(command)}`, "
                    f"and name the new file in {split.key}."
                )

    def _check_code_is_isolated(self, split: Split) -> None:
        reward = self._config.reward
        if reward.custom_reward_function.path or reward.sandbox_fusion.url:
            return
        for file in filter(partial(calls_reward, self._config), split.files):
            for source in {row["data_source"] for row in file.rows(["data_source"])}:
                if resolve_reward_preset(source, preset=reward.preset) == "prime_code":
                    raise DataError(
                        f"{file.path}: for the data source {source}, verl's default reward would run the model's code "
                        "on this machine, with no sandbox. Convert the file with `grpo-plugins prepare --task code` "
                        "and pass +task=code, or set reward.sandbox_fusion.url."
                    )

    def _check_ground_truths(self, split: Split) -> None:
        reward = selected_reward(self._config)
        if reward is None or not all("reward_model" in file.schema.names for file in split.files):
            return
        for file in split.files:
            if missing := set(reward.traits.columns) - {*file.schema.names, *file.fields_of("extra_info")}:
                raise DataError(f"{file.path} has no column {min(missing)!r}, which the reward {reward.name} reads.")
        for path, number, row in self._rows(split, "reward_model"):
            try:
                reward.check_reference((row["reward_model"] or {}).get("ground_truth"))
            except DataError as error:
                raise DataError(f"{path}, row {number}: {error}") from None

    def _unanswerable(self, split: Split) -> Iterator[str]:
        """Describe the rows that no response could get right.

        Such rows only cost their rollouts, and published sets have a few, so they do not stop a run.
        """
        rows = self._rows(split, "reward_model") if our_reward(self._config) == "math" else ()
        flawed = [
            f"{path}, row {number}: {flaw}"
            for path, number, row in rows
            if row.get("reward_model") and (flaw := reference_flaw(row["reward_model"].get("ground_truth")))
        ]
        if flawed:
            yield f"{len(flawed):,} that no response could get right ({flawed[0]})"

    def _check_rephrasings(self, split: Split) -> None:
        key, fits = self._config.data.prompt_key, prompt_fits(self._config, self._tokenizer)
        declared = {name for sampler in self._method.parts.samplers for name in sampler.traits.columns}
        rows = (prompt_columns(row) for _, _, row in self._rows(split, *declared | {key, "extra_info"}))
        prompts = (Prompt(row[key], 1, columns=row, fits=fits) for row in rows)
        source = ", ".join(file.path for file in split.files)
        raise_all(list(rewording_problems(self._method, prompts, source)), DataError)

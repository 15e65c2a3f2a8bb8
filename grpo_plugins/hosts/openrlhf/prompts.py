"""Turns a data set's rows into requests for the agent, and finds the faults that would show only in mid-run."""

import logging
from collections.abc import Iterator
from typing import Any

from openrlhf.datasets.prompts_dataset import preprocess_data

from grpo_plugins.api.draws import Messages, Prompt, derive_seed
from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.errors import DataError, raise_all, suggest
from grpo_plugins.hosts.common.outcomes import as_messages, prompt_columns
from grpo_plugins.hosts.common.rules import column_problems, rewording_problems
from grpo_plugins.hosts.openrlhf.flags import task_of
from grpo_plugins.hosts.openrlhf.records import Request, Run
from grpo_plugins.hosts.openrlhf.scoring import ground_truth

logger = logging.getLogger("grpo_plugins.openrlhf")


def chat_text(tokenizer: Any, messages: Messages) -> str:
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def token_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(text=texts, add_special_tokens=False)["input_ids"]


def sampler_view(request: Request, tokenizer: Any) -> Prompt:
    run = request.run

    def fits(messages: Messages) -> bool:
        return len(token_ids(tokenizer, [chat_text(tokenizer, messages)])[0]) <= run.prompt_budget

    seed = derive_seed(run.seed, request.position, request.messages)
    return Prompt(request.messages, run.group_size, seed, request.columns, fits)


def prepare_rows(data: Any, tokenizer: Any, run: Run, flags: Any, training: bool) -> list[dict[str, Any]]:
    """The rows that fit, each with a request as its label. `flags` is OpenRLHF's `args.data`."""
    source = "--data.prompt_dataset" if training else "--eval.dataset"
    for flag in ("input_key", "label_key"):
        if (name := getattr(flags, flag)) not in data.column_names:
            raise DataError(f"{source} has no column {name!r} (--data.{flag}). {suggest(name, data.column_names)}")
    reward = bind_reward(task) if (task := task_of(run.reward_urls[0])) else None
    rows = []
    for number, (row, length) in enumerate(_with_lengths(data, tokenizer, flags)):
        prompt, label = row[flags.input_key], row[flags.label_key]
        columns = prompt_columns(row)
        try:
            if row.get(flags.image_key):
                raise DataError("it has images, and recipes take only text on OpenRLHF.")
            reported = reward("", ground_truth(label)) if reward else None  # this also checks the ground truth
            if training:
                raise_all(list(column_problems(run.method, columns, reported)), DataError)
        except DataError as error:
            raise DataError(f"{source}, row {number}: {error}") from None
        if length <= run.prompt_budget:
            request = Request(run, as_messages(prompt), label, columns, training)
            name = row.get("datasource") or row.get("data_source") or "default"
            rows.append({flags.input_key: prompt, flags.label_key: request, "datasource": name})
    if dropped := len(data) - len(rows):  # OpenRLHF would cut their start off
        message = f"{source}: {dropped} of {len(data)} prompts have more than {run.prompt_budget} tokens"
        message += " (--data.max_len less --rollout.max_new_tokens)"
        if not rows:
            raise DataError(f"{message}.")
        logger.warning("%s and are left out.", message)
    if training:
        prompts = (sampler_view(row[flags.label_key], tokenizer) for row in rows)
        raise_all(list(rewording_problems(run.method, prompts, source)), DataError)
    return rows


def _with_lengths(data: Any, tokenizer: Any, flags: Any) -> Iterator[tuple[dict[str, Any], int]]:
    template = tokenizer.apply_chat_template if flags.apply_chat_template else None
    for batch in data.iter(1024):
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        if not all(isinstance(row[flags.input_key], str | list if template else str) for row in rows):
            wanted = "text or messages" if template else "text. For messages, pass --data.apply_chat_template"
            raise DataError(f"Each row of the column {flags.input_key!r} must hold {wanted}.")
        texts = [preprocess_data(row, flags.input_template, flags.input_key, None, template)[0] for row in rows]
        yield from zip(rows, map(len, token_ids(tokenizer, texts)), strict=True)

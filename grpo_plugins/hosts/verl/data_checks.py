"""Faults in the data that would otherwise show only in mid-run."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
from omegaconf import DictConfig

from grpo_plugins.draws import Messages, Prompt
from grpo_plugins.errors import DataError, GrpoError
from grpo_plugins.extras import require_extra
from grpo_plugins.hosts.verl.settings import MODEL, get
from grpo_plugins.method import Method

OUR_REWARDS = "pkg://grpo_plugins.rewards.scores"


def prompt_fits(config: DictConfig, tokenizer: Any, tools: Sequence[Any] = ()) -> Callable[[Messages], bool]:
    """verl cuts the start off a long prompt with only a warning, so samplers ask first."""
    from verl.utils.tokenizer import normalize_token_ids
    from verl.utils.tokenizer.chat_template import apply_chat_template

    schemas = [tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True) for tool in tools] or None
    extra = dict(config.data.get("apply_chat_template_kwargs") or {})
    limit = config.actor_rollout_ref.rollout.prompt_length

    def fits(messages: Messages) -> bool:
        ids = apply_chat_template(
            tokenizer, messages, tokenize=True, add_generation_prompt=True, tools=schemas, **extra
        )
        return len(normalize_token_ids(ids)) <= limit

    return fits


def data_problems(config: DictConfig, method: Method) -> list[str]:
    if get(config, "data.custom_cls.path"):  # it may read anything
        return []
    problems: list[str] = []
    train = _local_files(config, "train_files", problems)
    files = train + _local_files(config, "val_files", problems)
    try:
        if train and not problems and all(path.endswith(".parquet") for path in train):
            _check_row_count(config, train)
        reward = [get(config, f"reward.custom_reward_function.{key}") for key in ("path", "name")]
        if reward == [OUR_REWARDS, "math_score"]:
            require_extra("math", "math_verify")
        if reward == [OUR_REWARDS, "constraint_score"]:
            for path in files:
                _check_constraints(path)
        if train and method.parts.samplers:
            _check_sampler_columns(config, method, train)
    except GrpoError as error:
        problems.append(str(error))
    return problems


def _local_files(config: DictConfig, key: str, problems: list[str]) -> list[str]:
    named = get(config, f"data.{key}")
    if named is None:
        if not problems:
            problems.append(f"data.{key} is not set. `grpo-plugins prepare` makes the files.")
        return []
    paths = [str(path) for path in ([named] if isinstance(named, str) else named)]
    paths = [path for path in paths if "://" not in path and not set(path) & set("*?[")]
    found = [os.path.expanduser(path) for path in paths if os.path.isfile(os.path.expanduser(path))]
    # On a cluster, the files need only exist where the trainer runs.
    if get(config, "ray_kwargs.ray_init.address") == "local":
        problems += [f"data.{key}: there is no file {p}." for p in paths if os.path.expanduser(p) not in found]
    return found


def _rows(path: str, columns: list[str], optional: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    try:
        if path.endswith(".parquet"):
            file = pyarrow.parquet.ParquetFile(path)
            names, batches = file.schema_arrow.names, file.iter_batches(4096, columns=[*columns, *optional])
        else:
            table = pyarrow.json.read_json(path)
            names, batches = table.column_names, table.to_batches()
        if missing := [column for column in columns if column not in names]:
            hint = " Add it with `grpo-plugins rephrase`." if missing[0] == "rephrasings" else ""
            raise DataError(f"{path} has no column {missing[0]!r}.{hint}")
        for batch in batches:
            yield from batch.to_pylist()
    except pa.ArrowException as error:
        raise DataError(f"Cannot read {path}: {error}") from None


def _check_row_count(config: DictConfig, files: list[str]) -> None:
    named = config.data.train_files
    if len(files) < (1 if isinstance(named, str) else len(named)):  # some are elsewhere
        return
    try:
        rows = sum(pyarrow.parquet.read_metadata(path).num_rows for path in files)
    except pa.ArrowException as error:
        raise DataError(f"Cannot read {', '.join(files)}: {error}") from None
    if rows < config.data.train_batch_size:
        raise DataError(
            f"The training data has {rows} rows, fewer than data.train_batch_size={config.data.train_batch_size}."
        )


def _check_constraints(path: str) -> None:
    from grpo_plugins.rewards.scores import parse_constraints

    for number, row in enumerate(_rows(path, ["reward_model"])):
        try:
            parse_constraints(row["reward_model"]["ground_truth"])
        except DataError as error:
            raise DataError(f"{path}, row {number}: {error}") from None


def _check_sampler_columns(config: DictConfig, method: Method, files: list[str]) -> None:
    columns = [column for sampler in method.parts.samplers for column in sampler.traits.columns]
    media = [config.data.get(f"{kind}_key", f"{kind}s") for kind in ("image", "video", "audio")]
    for path in files:
        row = next(_rows(path, [config.data.prompt_key, *columns], media), {})
        if "rephrasings" in columns and any(row.get(key) for key in media):
            raise DataError(f"{path} has multimodal prompts, which cannot be rephrased.")
    if "rephrasings" not in columns:
        return

    from verl.utils import hf_tokenizer

    model = get(config, f"{MODEL}.tokenizer_path") or get(config, f"{MODEL}.path")
    tokenizer = hf_tokenizer(model, trust_remote_code=get(config, f"{MODEL}.trust_remote_code"))
    tokenizer.chat_template = get(config, f"{MODEL}.custom_chat_template") or tokenizer.chat_template
    fits = prompt_fits(config, tokenizer)
    for path in files:
        for row in _rows(path, [config.data.prompt_key, *columns]):
            prompt = Prompt(row[config.data.prompt_key], group_size=1, columns=row, fits=fits)
            if any(draw.wording for draw in method.draws(prompt)):
                return
    raise DataError(
        f"No row of {', '.join(files)} has a usable rephrasing: one that differs from the prompt and fits in "
        f"data.max_prompt_length={config.actor_rollout_ref.rollout.prompt_length}."
    )

"""Runs a sample's agent loop. verl builds one for every sample; its single-turn loop is built once here."""

import asyncio
from functools import cached_property
from typing import Any

import hydra
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput, DictConfigWrap, ToolListWrap, _agent_loop_registry
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
from verl.utils.rollout_trace import rollout_trace_attr

from grpo_plugins.errors import ConfigError, DataError, suggest
from grpo_plugins.hosts.verl.rollout.tool_loop import ToolLoopWithTurns

STOCK_SINGLE_TURN = {"_target_": f"{SingleTurnAgentLoop.__module__}.{SingleTurnAgentLoop.__qualname__}"}
STOCK_TOOL_LOOP = {"_target_": f"{ToolAgentLoop.__module__}.{ToolAgentLoop.__qualname__}"}
PROMPT_TOO_LONG = "rollout.prompt_length="
"""What verl's errors for a text or a multimodal prompt that does not fit have in common."""
REMEMBERED_PROMPTS = 1024


class SharedSingleTurnLoop(SingleTurnAgentLoop):
    """verl's single-turn loop, built once.

    verl's loop keeps nothing between calls, so one can serve all samples, and template a group's prompt once.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._tokens: dict[str, asyncio.Future[list[int]]] = {}

    async def ct_build_initial_tokens(self, messages: list[dict], **media: Any) -> list[int]:
        if any(media.values()):
            return await super().ct_build_initial_tokens(messages, **media)
        key = repr(messages)
        if key not in self._tokens:
            if len(self._tokens) >= REMEMBERED_PROMPTS:
                del self._tokens[next(iter(self._tokens))]
            self._tokens[key] = asyncio.ensure_future(super().ct_build_initial_tokens(messages, **media))
        return list(await self._tokens[key])


class AgentLoops:
    def __init__(self, worker: Any) -> None:
        self._arguments = {
            "trainer_config": DictConfigWrap(worker.config),
            "server_manager": worker.llm_client,
            "tokenizer": worker.tokenizer,
            "processor": worker.processor,
            "hf_model_type": worker.hf_model_type,
            "dataset_cls": worker.dataset_cls,
            "data_config": DictConfigWrap(worker.config.data),
            "tools": ToolListWrap(worker.tools),
        }

    async def run(self, name: str, params: dict, row: dict, trace: dict) -> list[AgentLoopOutput]:
        """The episode's outputs. `trace` is what verl's tracing is told about the sample."""
        try:
            with rollout_trace_attr(name="agent_loop", **trace):
                output = await self._loop(name).run(params, **row)
        except ValueError as error:
            if PROMPT_TOO_LONG not in str(error):
                raise
            # Were this only a failed sample, the run would leave out its longest problems and go on.
            raise DataError(
                f"The prompt with index {row.get('index')} is too long. Raise data.max_prompt_length, or drop such "
                f"rows with data.filter_overlong_prompts=true. verl says: {error}"
            ) from error
        outputs = output if isinstance(output, list) else [output]
        if not outputs:
            raise RuntimeError("The agent loop returned no output.")
        return outputs

    def _loop(self, name: str) -> Any:
        if name not in _agent_loop_registry:
            raise ConfigError(f"There is no agent loop {name!r}. {suggest(str(name), _agent_loop_registry)}")
        if _agent_loop_registry[name] == STOCK_SINGLE_TURN:
            return self._single_turn
        if _agent_loop_registry[name] == STOCK_TOOL_LOOP:
            return ToolLoopWithTurns(**self._arguments)
        return hydra.utils.instantiate(_agent_loop_registry[name], **self._arguments)

    @cached_property
    def _single_turn(self) -> SharedSingleTurnLoop:
        """The shared loop is built on first use, since it takes hold of the running event loop."""
        return SharedSingleTurnLoop(**self._arguments)

"""verl's `tool_agent` loop, made to note which turn each tool's reward and answer belongs to."""

from typing import Any

from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop

from grpo_plugins.hosts.verl.stored_turns import count_turns


class ToolLoopWithTurns(ToolAgentLoop):
    """Adds two lists to `extra_fields`, each with an entry for every turn.

    `turn_tool_reward` is the sum of what the turn's calls earned. verl's own `tool_rewards` has an entry for each call
    whose reward was not None, so it cannot be lined up afterwards. `turn_state` is what the tools answered just before
    the turn, unless a tool has set that list itself.
    """

    async def run(self, sampling_params: dict[str, Any], *args: Any, **row: Any) -> Any:
        self._earned: dict[int, float] = {}
        self._answers: dict[int, str] = {}
        output = await super().run(sampling_params, *args, **row)
        turns = range(count_turns(output.response_mask))
        output.extra_fields["turn_tool_reward"] = [self._earned.get(turn, 0.0) for turn in turns]
        output.extra_fields.setdefault("turn_state", [self._answers.get(turn - 1, "") for turn in turns])
        return output

    async def _handle_processing_tools_state(self, agent_data: Any) -> Any:
        turn = count_turns(agent_data.response_mask) - 1
        rewards, messages = len(agent_data.tool_rewards), len(agent_data.messages)
        state = await super()._handle_processing_tools_state(agent_data)
        self._earned[turn] = float(sum(agent_data.tool_rewards[rewards:]))
        self._answers[turn] = "\n".join(str(message["content"]) for message in agent_data.messages[messages:])
        return state

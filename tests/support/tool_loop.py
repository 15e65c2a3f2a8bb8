"""Importing this puts a loop of ours in the place of verl's `tool_agent`, which needs a model that calls tools."""

from verl.experimental.agent_loop.agent_loop import register
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop


@register("tool_agent")
class ToolHasTheLastWord(SingleTurnAgentLoop):
    """A tool repeats the answer's first token, which makes a right answer wrong if it is taken for the model's."""

    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        output.response_ids = [*output.response_ids, output.response_ids[0]]
        output.response_mask = [*output.response_mask, 0]
        output.response_logprobs = output.response_logprobs and [*output.response_logprobs, 0.0]
        return output

"""The tool of `toy_agent`, as verl's `tool_agent` loop calls it."""

from typing import Any

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import OpenAIFunctionToolSchema, ToolResponse

from grpo_plugins.toys.walking import WAYS, move

PARAMETERS = {"type": "object", "properties": {"way": {"type": "string", "enum": list(WAYS)}}, "required": ["way"]}


class Move(BaseTool):
    def __init__(self, config: dict, tool_schema: None) -> None:
        """Set the schema without verl's own constructor, which would print it into the command's output."""
        self.config, self.name = config, "move"
        function = {"name": self.name, "description": "Go to the next room.", "parameters": PARAMETERS}
        self.tool_schema = OpenAIFunctionToolSchema(type="function", function=function)

    async def execute(self, instance_id: str, parameters: dict, *, agent_data: Any) -> tuple[ToolResponse, float, dict]:
        kept = agent_data.extra_fields  # lasts for the episode, and reaches the reward's extra_info
        kept["room"], reward = move(agent_data.messages[0]["content"], kept.get("room"), parameters["way"])
        return ToolResponse(text=str(kept["room"])), reward, {}

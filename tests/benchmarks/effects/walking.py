"""`toy_agent`, with the turns, states and rewards that verl's `tool_agent` loop gives it."""

import re

from benchmarks.effects.task import Task

from grpo_plugins.toys import walking

CALL = re.compile(r'"way":"(\w+)"')


class Walking(Task):
    def __init__(self):
        super().__init__("toy_agent", 48, walking.score)

    def tool(self, problems, numbers):
        def answer(row, tokens):
            turns = self._turns(tokens)
            if len(turns) == walking.MOST_TURNS or not CALL.search(turns[-1]):
                return []
            rooms, _ = _walk(problems.wordings[numbers[row]][0], turns)
            return self.encode(f"<tool> {rooms[-1]} <assistant>")

        return answer

    def score(self, question, truth, tokens):
        *answered, last = self._turns(tokens)
        rooms, rewards = _walk(question, answered)
        result = self.reward(self.name, last, truth, {"room": rooms[-1], "turn_tool_reward": [*rewards, 0.0]})
        return result | {"turn_state": [str(room) for room in rooms]}

    def _turns(self, tokens):
        """Each turn's text. All but the first begin with the tool's answer."""
        text = " ".join(self.words[token] for token in tokens if token)
        return text.removesuffix("<end>").split("<end>")


def _walk(question, turns):
    """The room before the first turn and after each, and each move's reward. Only a turn's first call counts."""
    rooms, rewards = [None], []
    for turn in turns:
        room, reward = walking.move(question, rooms[-1], CALL.search(turn)[1])
        rooms.append(room)
        rewards.append(reward)
    return rooms, rewards

"""What verl's workers load for `steps.py`: responses of fixed, long-tailed lengths, and their rewards."""

from random import Random

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

GROUPS, TIED, GROUP_SIZE, TURNS = 16, 7, 8, 8


def fixed_length(seed, median, sigma, longest):
    """Sampling parameters for a log-normal length. Every run meets the same lengths."""
    length = round(median * Random(seed).lognormvariate(0, sigma))
    return {"max_tokens": min(max(length, 4), longest), "ignore_eos": True}


class FixedLengths(SingleTurnAgentLoop):
    """75 tokens at the median, as in `learner.py`."""

    def __init__(self, *args, sigma, **kwargs):
        super().__init__(*args, **kwargs)
        self.sigma = sigma

    async def run(self, sampling_params, index, session_id, **row):
        length = fixed_length(f"{index} {session_id}", 75.2, self.sigma, self.response_length)
        output = await super().run(sampling_params | length, **row)
        output.extra_fields["draw"] = session_id
        return output


class FixedTurns(AgentLoopBase):
    """One output a turn: about 24 tokens of the model's, which a tool answers with 16."""

    async def run(self, sampling_params, index, session_id, raw_prompt, **_):
        prompt, outputs = await self.ct_build_initial_tokens(list(raw_prompt)), []
        for turn in range(TURNS):
            random = Random(seed := f"{index} {session_id} {turn}")
            params = sampling_params | fixed_length(seed, 24, 0.5, self.rollout_config.response_length)
            said = await self.server_manager.generate(
                f"{index}-{session_id}", prompt_ids=prompt, sampling_params=params
            )
            tokens = {"response_ids": said.token_ids, "response_mask": [1] * len(said.token_ids)}
            extra = {"response_logprobs": said.log_probs, "extra_fields": said.extra_fields | {"draw": session_id}}
            outputs.append(AgentLoopOutput(prompt_ids=prompt, **tokens, **extra, num_turns=2, metrics={}))
            prompt = prompt + said.token_ids + random.choices(range(3, 100), k=16)
        return outputs


def score(extra_info, **_):
    tied = extra_info["index"] * TIED % GROUPS < TIED  # 7 of any 16 in a row
    return float(tied or extra_info["draw"] % 2)


def untied(extra_info, **_):
    return float(extra_info["draw"] % 2)

"""A user's own code, plugged into real runs through verl's ordinary settings."""

import copy
import os
from pathlib import Path

import torch
import transfer_queue as tq
from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

from grpo_plugins.toys.arithmetic import score

FIELDS = "uid prompts responses response_mask rm_scores advantages rollout_log_probs old_log_probs ref_log_prob"
SAVE_FIRST_STEP = ["trainer.checkpoint_callback_class=support.probes.SaveFirstStep", "trainer.save_freq=1"]


class SaveFirstStep(CheckpointCallback):
    """Saves the first step's rows, as the trainer and its workers saw them."""

    def on_save(self, trainer, global_step, checkpoint_dir, **_):
        if global_step != 1:
            return
        keys = sorted(tq.kv_list("train")["train"])
        data = tq.kv_batch_get(keys, "train", [*FIELDS.split(), "extra_info", "grpo_wording", "grpo_temperature"])
        columns = {
            name: list(data[name]) if name in ("uid", "extra_info") else values.unbind()
            for name, values in data.items()
        }
        rows = [
            {"key": key} | {name: v[n].clone() if torch.is_tensor(v[n]) else v[n] for name, v in columns.items()}
            for n, key in enumerate(keys)
        ]
        torch.save(rows, Path(checkpoint_dir).parents[1] / "first_step.pt")


class TwoTurns(SingleTurnAgentLoop):
    """Answers, receives one token from the environment, and answers again."""

    async def run(self, sampling_params, **kwargs):
        output = await super().run(sampling_params, **kwargs)
        output.response_ids, output.response_logprobs = output.response_ids[:2], output.response_logprobs[:2]
        history = [*output.prompt_ids, *output.response_ids, 4]
        params = sampling_params | {"max_tokens": 3}
        second = await self.server_manager.generate("second", prompt_ids=history, sampling_params=params)
        output.response_mask = [1] * len(output.response_ids) + [0] + [1] * len(second.token_ids)
        output.response_ids += [4, *second.token_ids]
        output.response_logprobs += [0.0, *second.log_probs]
        return output


class UnevenEpisodes(SingleTurnAgentLoop):
    """The first draw's episode has three outputs. Of the others, one fails and one goes unscored."""

    async def run(self, sampling_params, **kwargs):
        if kwargs["session_id"] == 1:
            raise RuntimeError("the environment crashed")
        output = await super().run(sampling_params, **kwargs)
        output.extra_fields["draw"] = kwargs["session_id"]
        return [copy.deepcopy(output) for _ in range(3 if kwargs["session_id"] == 0 else 1)]


def first_draw_wins(data_source, solution_str, ground_truth, extra_info, **_):
    assert os.environ["HOME"] == os.environ["TEST_HOME"]  # where a worker finds the user's models and data
    return None if extra_info["draw"] == 2 else float(extra_info["draw"] == 0)


def second_answer(data_source, solution_str, ground_truth, **_):
    return float("".join(solution_str.split()).endswith(ground_truth))


def until_told(data_source, solution_str, ground_truth, marker, **_):
    """The task's reward until the run has logged two steps, and then 0 for everything."""
    done = Path(marker).exists() and Path(marker).read_text().count("grad_norm") >= 2
    return 0.0 if done else score(data_source, solution_str, ground_truth)


def broken(**_):
    raise KeyError("solution")


def by_token(extra_info, folder, **_):
    """No outcome, and 1 for each even token. Its server is down from the fourth step, until it is mended."""
    log = Path(folder, "out/metrics.jsonl")
    if log.exists() and log.read_text().count("grad_norm") >= 3 and not Path(folder, "mended").exists():
        raise ConnectionError("the judge is down")
    return {"score": 0.0, "step_rewards": [float(token % 2 == 0) for token in extra_info["response_ids"]]}

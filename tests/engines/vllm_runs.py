"""Runs verl's own command with its vLLM rollout, and reads back what was requested, sampled and trained on."""

import json
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch
import transfer_queue as tq
from engines import vllm_on_cpu
from support.runs import TESTS, VERL, environment, run
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper
from verl.trainer.ppo.checkpoint_callback import CheckpointCallback

SHARED_IMPORTS = [
    "verl.trainer.ppo.v1",
    "verl.workers.engine_workers",
    "verl.workers.rollout.vllm_rollout.vllm_async_server",
    "vllm.v1.worker.cpu_worker",
]
TENSOR_FIELDS = ["prompts", "responses", "rollout_log_probs", "grpo_temperature", "grpo_wording", "grpo_weight"]
TENSOR_FIELDS += ["teacher_log_probs"]


class SaveRows(CheckpointCallback):
    """Saves a step's rows in its checkpoint."""

    def on_save(self, trainer, global_step, checkpoint_dir, **_):
        keys = sorted(tq.kv_list("train")["train"])
        rows = [{"uid": key.split("_")[0]} for key in keys]
        for name, values in tq.kv_batch_get(keys, "train", [*TENSOR_FIELDS, "extra_info"]).items():
            for row, value in zip(rows, values.unbind() if name in TENSOR_FIELDS else values, strict=True):
                row[name] = value.clone() if name in TENSOR_FIELDS else value.data
        torch.save(rows, Path(checkpoint_dir, "rows.pt"))


class VllmRun:
    """A finished run that saved its weights and rows at every step."""

    def __init__(self, folder, *flags, machine="fsdp_vllm_cpu", validate=False, timeout=900):
        vllm_on_cpu.install(folder)
        probes = ["trainer.save_freq=1", "trainer.default_local_dir=saved", "trainer.logger=[file]"]
        probes += ["trainer.checkpoint_callback_class=engines.vllm_runs.SaveRows"]
        probes += [f"hydra.job.env_set.GRPO_PLUGINS_SHARED_IMPORTS='{' '.join(SHARED_IMPORTS)}'"]
        if not validate:
            probes += ["trainer.val_before_train=false", "trainer.test_freq=-1"]
        variables = environment(
            folder,
            TESTS / "engines/shared_imports",
            VLLM_REQUEST_LOG=str(folder / "requests.jsonl"),
            VERL_FILE_LOGGER_PATH=str(folder / "metrics.jsonl"),
        )
        command = [*VERL, f"--config-dir={TESTS}/engines/conf", f"+machine={machine}", *probes, *flags]
        self.folder, self.process = folder, run(command, folder, variables, timeout=timeout).ok()
        self.steps = self.process.steps("metrics.jsonl")
        self.requests = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]

    def accuracies(self):
        records = [record["data"] for record in self.process.metrics("metrics.jsonl")]
        return [value for data in records for key, value in data.items() if key.startswith("val-core/")]

    def rows(self, step):
        return torch.load(self.folder / f"saved/global_step_{step}/rows.pt")

    def groups(self, step):
        groups = defaultdict(list)
        for row in self.rows(step):
            groups[row["uid"]].append(row)
        return list(groups.values())

    def model_after(self, step):
        return self.folder / f"saved/global_step_{step}/actor/huggingface"


@cache
def _model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def sampling_log_probs(model_folder, row, prompt=None, temperature=1.0, top_k=None, top_p=None):
    """What `transformers` makes of the row's response, after the prompt that it was stored with or another."""
    prompt, response = prompt or row["prompts"].tolist(), row["responses"]
    logits = _model(model_folder)(torch.tensor([prompt + response.tolist()])).logits[0, len(prompt) - 1 : -1]
    logits = logits / temperature
    if top_k:
        logits = TopKLogitsWarper(top_k)(None, logits)
    if top_p:
        logits = TopPLogitsWarper(top_p)(None, logits)
    return logits.log_softmax(-1)[range(len(response)), response]


def largest_error(model_folder, rows):
    """Between the log-probs that vLLM reported and that model's own."""
    return max((row["rollout_log_probs"] - sampling_log_probs(model_folder, row)).abs().max() for row in rows)

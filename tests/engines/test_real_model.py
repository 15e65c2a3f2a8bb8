"""SmolLM2-135M-Instruct takes steps on GSM8K through `prepare`, `+task=math` and vLLM.

The variable GSM8K names a JSONL file of that data set.
"""

import os
import re

import pytest
from engines.vllm_runs import VllmRun, largest_error
from huggingface_hub import snapshot_download
from support.runs import CLI, run
from transformers import AutoTokenizer

pytestmark = [pytest.mark.slow, pytest.mark.long]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LIMIT = 64
# With the default instruction, it would reason past any limit that a CPU has time for.
INSTRUCTION = r"Answer in one short sentence, with the number in \boxed{}."


@pytest.mark.skipif("GSM8K" not in os.environ, reason="Set GSM8K to a JSONL file of that data set.")
def test_smollm2_takes_steps_on_gsm8k(tmp_path):
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors", "merges.txt"])
    source = os.path.abspath(os.environ["GSM8K"])
    options = ["--task", "math", "--instruction", INSTRUCTION, "--out", "gsm8k.parquet"]
    run([*CLI, "prepare", source, *options], tmp_path).ok()
    # So small a model is seldom right, so it is mostly the length penalty that tells a group's answers apart.
    flags = f"""
        +recipe=dapo +task=math data.train_files=gsm8k.parquet actor_rollout_ref.model.path={model}
        data.train_batch_size=4 data.max_prompt_length=128 data.max_response_length={LIMIT}
        actor_rollout_ref.rollout.n=4 actor_rollout_ref.actor.optim.lr=1e-5 trainer.total_training_steps=2
        grpo.dynamic_sampling=null grpo.updates_per_rollout=2 grpo.options.overlong.buffer=48
        grpo.shapers=[overlong,mask_truncated] actor_rollout_ref.actor.ppo_max_token_len_per_gpu=1024
        actor_rollout_ref.rollout.max_num_batched_tokens=512 actor_rollout_ref.rollout.max_num_seqs=16
        actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=128
    """.split()
    trained = VllmRun(tmp_path, *flags, timeout=1800)

    end = AutoTokenizer.from_pretrained(model).eos_token_id
    assert len(trained.steps) == 2
    assert re.findall(r"grpo-plugins: (?:skip|run) .*: (on|off)", trained.process.stdout) == ["on"] * 4
    for number, step in enumerate(trained.steps, start=1):
        assert step["actor/grad_norm"] > 0
        assert step["grpo/failed_rows"] == step["grpo/unscored_rows"] == 0
        assert step["training/rollout_probs_diff_mean"] < 1e-4
        cut = [row["responses"][-1].item() != end for row in trained.rows(number)]
        assert step["grpo/truncated_share"] == pytest.approx(sum(cut) / len(cut))
    rows = trained.rows(2)[::4]
    assert largest_error(trained.model_after(1), rows) < 2e-3
    assert largest_error(model, rows) > 2e-2

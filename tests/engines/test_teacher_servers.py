"""verl's own teacher servers on vLLM, one for each of two data sources, under the recipe `opd`."""

import pyarrow
import pyarrow.parquet
import pytest
import torch
from engines.vllm_runs import VllmRun, sampling_log_probs
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_plugins.toys.assets import toy_asset

pytestmark = pytest.mark.slow
SCALES = {"first": 0.8, "second": 1.2}


def save_teacher(folder, scale):
    student = toy_asset("toy_math", "model")
    model = AutoModelForCausalLM.from_pretrained(student)
    for weight in model.parameters():
        weight.data *= scale
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(student).save_pretrained(folder)


def test_each_source_is_scored_by_its_own_server_and_needs_no_reward(tmp_path):
    prompts = pyarrow.parquet.read_table(toy_asset("toy_math", "train.parquet"))["prompt"].to_pylist()[:16]
    sources = [*SCALES] * 8
    data = {"prompt": prompts, "data_source": sources, "extra_info": [{"source": name} for name in sources]}
    pyarrow.parquet.write_table(pyarrow.table(data), tmp_path / "prompts.parquet")
    flags = ["+recipe=opd", "+task=toy_math", "trainer.total_training_steps=2", "data.train_batch_size=8"]
    flags += ["data.train_files=prompts.parquet", "reward.custom_reward_function.path=null"]
    flags += ["distillation.enabled=true", "distillation.nnodes=1", "distillation.n_gpus_per_node=2"]
    for name, scale in SCALES.items():
        save_teacher(tmp_path / name, scale)
        server = "name:vllm,dtype:float32,enforce_eager:true,tensor_model_parallel_size:1,max_model_len:128"
        teacher = f"key:{name},model_path:'{tmp_path / name}',num_replicas:1"
        inference = f"{server},prompt_length:64,response_length:6,load_format:auto"
        flags.append(f"+distillation.teacher_models.{name}={{{teacher},inference:{{{inference}}}}}")
    flags += ["data.val_files=prompts.parquet", "trainer.val_before_train=false"]
    trained = VllmRun(tmp_path, *flags, validate=True)

    trained.process.assert_on_loopback()
    assert len(trained.steps) == 2
    assert set(trained.accuracies()) == {0} and not (tmp_path / "saved/best.json").exists()
    for number, step in enumerate(trained.steps, start=1):
        assert step["actor/grad_norm"] > 0
        assert step["grpo/failed_rows"] == step["grpo/reward"] == 0
        gaps = []
        for row in trained.rows(number):
            expected = sampling_log_probs(tmp_path / row["extra_info"]["source"], row)
            torch.testing.assert_close(row["teacher_log_probs"], expected, atol=5e-4, rtol=0)
            gaps.append(row["rollout_log_probs"] - expected)
        assert len(gaps) == 8
        assert step["grpo/reverse_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-3)

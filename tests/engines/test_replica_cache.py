"""A group with a long prompt stays on one replica, as vLLM's count of cached tokens shows."""

from random import Random

import pyarrow
import pyarrow.parquet
import pytest
from engines.vllm_runs import VllmRun
from support.models import random_model, save_setup

pytestmark = [pytest.mark.slow, pytest.mark.long]
GROUPS, SIZE, LENGTH = 16, 4, 1040


def tokens_read(folder, *method):
    """The prompt tokens that two replicas computed in one step, and did not find in their caches."""
    folder.mkdir()
    setup = save_setup(folder, random_model(max_position_embeddings=2048))
    prompts = [" ".join(Random(group).choices(["<pad>", "<unknown>"], k=LENGTH)) for group in range(GROUPS)]
    same = {"data_source": "openai/gsm8k", "reward_model": {"ground_truth": "1"}}
    rows = [{"prompt": [{"role": "user", "content": prompt}], **same} for prompt in prompts]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "data.parquet")
    flags = f"""
        trainer.n_gpus_per_node=2 trainer.total_training_steps=1 trainer.save_freq=-1 data.train_batch_size={GROUPS}
        data.max_prompt_length={LENGTH} data.max_response_length=4 actor_rollout_ref.rollout.n={SIZE}
        actor_rollout_ref.actor.ppo_mini_batch_size={GROUPS}
    """.split()
    requests = VllmRun(folder, *setup, *flags, *method).requests
    assert len(requests) == GROUPS * SIZE and {request["replica"] for request in requests} == {"0", "1"}
    return sum(LENGTH - request["cached_tokens"] for request in requests)


def test_each_prompt_is_read_once_where_stock_verl_reads_it_on_both_replicas(tmp_path):
    ours = tokens_read(tmp_path / "ours", "+recipe=grpo")
    stock = tokens_read(tmp_path / "stock", "algorithm.adv_estimator=grpo")
    print(f"prompt tokens read: ours {ours}, stock {stock}")
    assert ours < 1.1 * GROUPS * LENGTH < 1.5 * GROUPS * LENGTH < stock

# @package _global_
defaults:
- /recipe: grpo
- _self_
actor_rollout_ref:
  model:
    path: /project/run/checkpoints/global_step_3/actor/huggingface
  rollout:
    temperature: 1.0
    top_p: 1.0
    top_k: -1
    val_kwargs:
      do_sample: true
      'n': 4
      temperature: ${actor_rollout_ref.rollout.temperature}
      top_p: ${actor_rollout_ref.rollout.top_p}
      top_k: ${actor_rollout_ref.rollout.top_k}
data:
  max_prompt_length: 32
  max_response_length: 2
  train_files: /project/evaluation/verl/problems.parquet
  train_batch_size: 1
  val_files: /project/evaluation/verl/problems.parquet
  val_batch_size: 2048
  filter_overlong_prompts: false
ray_kwargs:
  ray_init:
    runtime_env:
      py_executable: /grpo-plugins/.venv/bin/python -P /grpo-plugins/grpo_plugins/hosts/verl/local/shared_imports/stand_in.py
trainer:
  val_only: true
  resume_mode: disable
new_keys:
- evaluation
evaluation:
  generations: /project/evaluation/verl/generations.unfinished
  step: 3

# @package _global_
# Settings for the generated tasks. Their files and tiny models are built on first use, and cached.
data:
  train_batch_size: 16
  max_prompt_length: 64
  seed: 1
actor_rollout_ref:
  actor:
    optim:
      lr: 2.0e-4
trainer:
  total_training_steps: 30
  total_epochs: ${grpo_epochs:${trainer.total_training_steps}}
  test_freq: 10

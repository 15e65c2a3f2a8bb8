# @package _global_
# Settings for data from `grpo-plugins prepare`. Name the file with data.train_files, or several with `sources`.
data:
  train_files: ${grpo_sources:training_files,null}
  val_files: ${grpo_sources:validation_files,${grpo_val_files:${data.train_files}}}
  train_batch_size: 32
  max_prompt_length: 1024
  max_response_length: 1024
  # A long prompt would otherwise stop the run. verl's log says how many rows this drops.
  filter_overlong_prompts: true
  seed: 1
actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
trainer:
  # One epoch, unless trainer.total_training_steps is set.
  total_epochs: ${grpo_epochs:${trainer.total_training_steps}}
  test_freq: 20

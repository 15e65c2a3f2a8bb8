# @package _global_
# A walk of several turns with a tool, and a reward and a state for each turn. Offline, on verl's tool_agent loop.
defaults: [_toy, _self_]
data:
  train_files: ${grpo_toy:toy_agent,train.parquet}
  val_files: ${grpo_toy:toy_agent,val.parquet}
  max_response_length: 48
actor_rollout_ref:
  actor:
    optim:
      lr: 4.0e-4
  model:
    path: ${grpo_toy:toy_agent,model}
  rollout:
    agent:
      default_agent_loop: tool_agent
    multi_turn:
      enable: true
      max_assistant_turns: 8
      tool_config_path: ${grpo_toy:toy_agent,tools.yaml}
reward:
  custom_reward_function:
    path: pkg://grpo_plugins.toys.walking
    name: score

# @package _global_
# What every recipe starts from: each key of the method, and each option of the built-in plugins.
grpo:
  samplers: []
  shapers: []
  estimator: zscore
  advantage_shapers: []
  loss: ppo
  kl: null
  kl_row_share: 1.0
  aggregation: seq-mean-token-mean
  length_normalizer: null
  rollout_weight_cap: null
  corrections: []
  dynamic_sampling: null
  teacher: {model: null, temperature: null}
  updates_per_rollout: 1
  trainer: sync
  skip_dead_work: true
  options:
    zscore: {std: sample, eps: 1.0e-6}
    dual_anchor:
      alpha: 0.2
      goal_center: max_half_and_group_mean
      scale: paper
      prospect: true
      prospect_beta: 0.8
      lambda_pos: 1.25
      lambda_neg: 2.0
    pass_at_k: {k: 4}
    decoupled: {rewards: [], weights: null, eps: 1.0e-6}
    gigpo: {gamma: 0.95, weight: 1.0, std: sample, eps: 1.0e-6}
    turn_return: {gamma: 1.0}
    ppo: {clip_low: 0.2, clip_high: 0.2, dual_clip: null}
    abc: {eps1: 0.2, eps2: 0.2, eps3: 0.2, eps4: 0.2}
    high_entropy: {share: 0.2, clip_low: 0.2, clip_high: 0.2, dual_clip: null}
    sequence_clip: {clip_low: 3.0e-4, clip_high: 4.0e-4}
    clipped_weight: {clip_low: null, clip_high: 0.2, against: old}
    soft_gate: {tau_pos: 1.0, tau_neg: 1.05}
    divergence_mask: {delta: 0.15, divergence: tv, against: sampler, cap: null}
    entropy_on_ties: {alpha: 0.1, clip_low: 0.2, clip_high: 0.2}
    distill: {beta: 1.0, clamp: null, with_reward: true}
    teacher_weight: {share: 0.5, bound: 0.2, decay_steps: null}
    k3: {beta: 0.04}
    kl_by_sign: {beta_pos: 0.01, beta_neg: 0.025}
    weighted_k3: {beta: 0.001}
    icepop: {low: 0.5, high: 5.0}
    sequence_band: {low: 0.999, high: 1.002, weighted: true}
    off_policy_mask: {delta: 0.5}
    retire_solved: {pass_rate: 0.9, rest: 4}
    mopps: {factor: 16, target: 0.5, decay: 1.0, max_wait: 128}
    multi_temperature: {temperatures: [0.1, 0.4, 0.7, 1.0], own_temperature: false}
    adaptive: {first_share: 0.5, min_size: 2, max_factor: 4.0, decay: 0.5}
    rephrase: {n: 3, anchor: true}
    group_length: {weight: 0.1, right_from: null}
    overlong: {max_length: null, buffer: null, factor: 1.0}
    mark_ties: {right_above: null}
    max_variance: {keep: 8}
    show_solution:
      source: reference
      column: ground_truth
      before: "\n\nThis is a correct solution:\n"
      after: "\n\nNow solve the problem in your own way."
    whiten: {over: rows, eps: 1.0e-6}
    prospect: {beta: 0.8, lambda_pos: 1.25, lambda_neg: 2.0}

# The data as parts, each with its files, reward and weight: `NAME: {files: FILE, reward: math, weight: 3}`.
sources: null
# Sets every seed of the run: data order, sampling and mini-batches. null leaves each as it is.
seed: null
# Where to keep metrics.jsonl, the resolved config and the versions. null leaves logging to verl alone.
run_dir: null
# Which groups of each step to keep in run_dir, for `grpo-plugins show`: few, all or none.
store_samples: few
# Seconds that one call of the reward function may take before its row is given up. null is no limit.
reward_timeout: 600
# Whether to continue from a checkpoint that was trained by another method, on other data or with other settings.
resume_other_method: false
# Rules that were read from an engine's source. Set one to true if it does not hold for your version of the engine.
skip_checks:
  ignored_settings: false
  vllm_version: false
  vllm_temperature: false
  vllm_lora_rank: false
  vllm_logprobs: false
  sglang_seeds: false
  sglang_logprobs: false
  sglang_hybrid_replicas: false
  ulysses_attention: false
  architecture: false
  rollout_ranks: false
  training_ranks: false
  model_split: false
  context_length: false
  megatron_warm_up: false

# verl reads these before our trainer exists, so Hydra derives them from the block above.
algorithm:
  adv_estimator: ${grpo.estimator}
actor_rollout_ref:
  actor:
    use_kl_loss: ${grpo_needs_reference:${grpo.loss},${grpo.kl}}
    ppo_mini_batch_size: ${grpo_mini_batch:${data.train_batch_size},${grpo.updates_per_rollout}}
  rollout:
    n: 8
    # Paused requests keep their places in the server. With verl's 1,024, the call that wakes it can find none free.
    ray_actor_max_concurrency: 1000000
trainer:
  v1:
    trainer_mode: ${grpo_trainer:${grpo.trainer}}
    separate_async:
      parameter_sync_step: ${grpo_updates:}
    sampler:
      # verl's default drops the groups that take longest, which are those with the longest answers.
      max_off_policy_strategy: wait
      # verl looks for finished groups every 2 s. A look lists every row, so a small step can afford more of them.
      poll_interval: ${grpo_poll_interval:${data.train_batch_size},${actor_rollout_ref.rollout.n}}

hydra:
  run:
    dir: /project/evaluation/verl/hydra
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: '${hydra.help.header}

      == Configuration groups ==

      Compose your configuration from those groups (group=option)


      $APP_CONFIG_GROUPS


      == Config ==

      Override anything in the config (foo.bar=value)


      $CONFIG


      ${hydra.help.footer}

      '
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
    disable_existing_loggers: false
  job_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][%(name)s][%(levelname)s] - %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
      file:
        class: logging.FileHandler
        formatter: simple
        filename: ${hydra.runtime.output_dir}/${hydra.job.name}.log
    root:
      level: INFO
      handlers:
      - console
      - file
    disable_existing_loggers: false
  callbacks:
    grpo_plugins:
      _target_: grpo_plugins.hosts.verl.composition.BeforeRay
  mode: RUN
  searchpath:
  - file:///project/evaluation/verl/recipes
  output_subdir: .hydra
  overrides:
    hydra:
    - hydra.searchpath=[file:///project/evaluation/verl/recipes]
    - hydra.run.dir=/project/evaluation/verl/hydra
    - hydra.mode=RUN
    task:
    - +machine=cpu
    - +task=math
    - +own_recipe=eval_bfc33b14
    - run_dir=/project/evaluation/verl
    - trainer.default_local_dir=/project/evaluation/verl/checkpoints
    - run_dir=null
  job:
    name: main_ppo
    chdir: null
    override_dirname: +machine=cpu,+own_recipe=eval_bfc33b14,+task=math,run_dir=/project/evaluation/verl,run_dir=null,trainer.default_local_dir=/project/evaluation/verl/checkpoints
    id: ???
    num: ???
    config_name: ppo_trainer
    env_set:
      GRPO_PLUGINS_LOCAL_RAY: '1'
      VERL_PLATFORM: cpu
      TQ_NUM_THREADS: '1'
      GRPO_PLUGINS_SHARED_IMPORTS: verl.trainer.main_ppo grpo_plugins.hosts.verl.trainer
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /project
    config_sources:
    - path: /grpo-plugins/grpo_plugins/hosts/verl/conf
      schema: file
      provider: grpo-plugins-check
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /grpo-plugins/.venv/lib/python3.11/site-packages/verl/trainer/config
      schema: file
      provider: main
    - path: /grpo-plugins/recipes
      schema: file
      provider: grpo-plugins
    - path: /project/evaluation/verl/recipes
      schema: file
      provider: hydra.searchpath in command-line
    - path: ''
      schema: structured
      provider: schema
    output_dir: /project/evaluation/verl/hydra
    choices:
      own_recipe: eval_bfc33b14
      recipe: grpo
      task: math
      machine: cpu
      transfer_queue: transfer_queue
      distillation: distillation
      algorithm@algorithm.rollout_correction: rollout_correction
      reward: reward
      model@critic.model: hf_model
      model@actor_rollout_ref.model: hf_model
      rollout@actor_rollout_ref.rollout: rollout
      data: legacy_data
      model_engine: dp
      critic: dp_critic
      critic/../engine@critic.fsdp: fsdp
      critic/../optim@critic.optim: fsdp
      ref@actor_rollout_ref.ref: dp_ref
      ref/../engine@actor_rollout_ref.ref.fsdp_config: fsdp
      actor@actor_rollout_ref.actor: dp_actor
      actor/../engine@actor_rollout_ref.actor.fsdp_config: fsdp
      actor/../optim@actor_rollout_ref.actor.optim: fsdp
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: default
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false

"""What is refused before Ray starts, on verl's real config."""

import contextlib
import functools
import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import ray
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError
from support.plugins import registry_with
from support.rig import composed
from support.scripts import ORDINARY
from support.settings import assert_advice_works, configured
from verl.trainer.ppo.utils import need_reference_policy

from grpo_plugins import ConfigError
from grpo_plugins.cli.check import checked_launch
from grpo_plugins.core.recipe_files import members
from grpo_plugins.core.registry import HOOKS, installed
from grpo_plugins.errors import raise_all
from grpo_plugins.hosts.verl.before_ray import BeforeRay
from grpo_plugins.hosts.verl.checks.drop_ins import drop_in_problems
from grpo_plugins.hosts.verl.checks.preflight import checked_settings, preflight
from grpo_plugins.hosts.verl.checks.typed_keys import typed_keys
from grpo_plugins.hosts.verl.launch import validate_as_verl
from grpo_plugins.hosts.verl.overlap import DEFAULTS
from grpo_plugins.hosts.verl.run.folder import describe_run
from grpo_plugins.hosts.verl.settings import updates_per_rollout
from grpo_plugins.losses.ppo import ppo

A, R, C = "actor_rollout_ref.actor", "actor_rollout_ref.rollout", "algorithm.rollout_correction"


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    """With a cluster named, the data and the model need not be here. Nothing connects to it."""
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")


def check(line):
    config = configured(line)
    if "grpo" in config:
        preflight(config)
    else:
        raise_all(drop_in_problems(config, typed_keys(config)))
    return config


def test_our_copy_of_verls_defaults_is_right():
    config = composed()
    assert {key: OmegaConf.select(config, key) for key in DEFAULTS} == DEFAULTS


# The machines take turns with the recipes, which set no engine's keys. The papers do.
RUNS = [(f"recipe={name}", machine) for name, machine in zip(members("recipe"), itertools.cycle(members("machine")))]
RUNS += [(f"papers={name}", machine) for name in members("papers") for machine in ("gpu", "fsdp", "megatron")]


@pytest.mark.parametrize(("recipe", "machine"), RUNS)
def test_every_recipe_passes_verls_own_validation(recipe, machine):
    needed = ["grpo.options.decoupled.rewards=[acc,format]"] if recipe == "recipe=gdpo" else []
    needed += ["grpo.teacher.model=larger"] if recipe.endswith("opd") else []
    config = composed(f"+machine={machine}", f"+{recipe}", *needed, "++ray_kwargs.ray_init.address=auto", hydra=True)
    method = checked_settings(config)
    validate_as_verl(config)
    assert config.actor_rollout_ref.actor.strategy == ("megatron" if machine == "megatron" else "fsdp2")
    assert config.trainer.v1.trainer_mode == "grpo_sync"
    assert need_reference_policy(config) == bool(method.config.kl)
    assert updates_per_rollout(config) == method.config.updates_per_rollout


@pytest.mark.parametrize("machine", ["fsdp", "megatron"])
def test_a_papers_sizes_hold_in_either_order_and_on_8_to_64_gpus(machine):
    for nodes in (1, 3, 8):
        config = configured(f"+papers=dapo +machine={machine} trainer.nnodes={nodes}")
        checked_settings(config)
    assert config.actor_rollout_ref.rollout.tensor_model_parallel_size == 8
    assert config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu == 2048 + 20480
    assert config.actor_rollout_ref.actor.checkpoint.save_contents == ["model", "optimizer", "extra"]


@pytest.mark.parametrize(
    "line",
    [
        " ".join([*ORDINARY, "+recipe=abc_grpo"]),
        " ".join(["+recipe=abc_grpo", *ORDINARY]),
        f"+recipe=dapo {A}.clip_ratio_low=0.2 {A}.clip_ratio_high=0.28 {A}.loss_agg_mode=token-mean",
        "+recipe=dapo algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc",
        f"+recipe=dr_grpo algorithm.norm_adv_by_std_in_grpo=false {A}.loss_scale_factor=512",
        f"+recipe=grpo grpo.kl=k3 {A}.use_kl_loss=true {A}.kl_loss_coef=0.04 {A}.entropy_coeff=0.01",
        f"+recipe=grpo grpo.estimator=rloo grpo.loss=gspo {A}.clip_ratio_high=0.0004",
        f"+recipe=abc_grpo grpo.updates_per_rollout=1 {A}.ppo_epochs=2",
        "+recipe=abc_grpo grpo.options.abc.eps3=null",
        "+recipe=grpo trainer.v1.trainer_mode=sync",
        f"+recipe=grpo {C}.bypass_mode=true",
        f"algorithm.adv_estimator=dr_grpo {A}.policy_loss.loss_mode=abc {A}.clip_ratio_high=0.28",
    ],
)
def test_settings_that_agree_are_accepted(line):
    config = check(line)
    assert config.algorithm.adv_estimator != "gae"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+recipe=grpo grpo.estimator=rlo", "Did you mean rloo"),
        ("+recipe=abc_grpo +grpo.options.abc.eps=0.1", "eps is not an option"),
        ("+recipe=abc_grpo grpo.options.abc.eps2=2", "eps2=2"),
        ("+recipe=grpo grpo.options.abc.eps3=0.1", "the method does not use abc"),
        (f"+recipe=abc_grpo {A}.clip_ratio_high=0.28", "grpo.options.abc.eps1=0.28 grpo.options.abc.eps3=0.28"),
        (f"+recipe=dapo {A}.clip_ratio_high=0.2", "grpo.options.ppo.clip_high"),
        (f"+recipe=grpo {A}.clip_ratio=0.1", "grpo.options.ppo.clip_low"),
        (f"+recipe=grpo {A}.clip_ratio_c=3.0", "grpo.options.ppo.dual_clip"),
        (f"+recipe=abc_grpo {A}.policy_loss.loss_mode=vanilla", "grpo.loss=ppo"),
        (f"+recipe=grpo {A}.loss_agg_mode=token-mean", "grpo.aggregation=token-mean"),
        (f"+recipe=dr_grpo {A}.loss_scale_factor=100", "grpo.length_normalizer"),
        ("+recipe=grpo algorithm.adv_estimator=rloo", "grpo.estimator=rloo"),
        ("+recipe=grpo algorithm.norm_adv_by_std_in_grpo=false", "grpo.estimator=dr_grpo"),
        ("+recipe=grpo algorithm.use_kl_in_reward=true", "grpo.kl=k3"),
        (f"+recipe=mdp_grpo {A}.use_kl_loss=false", "grpo.kl=null"),
        (f"+recipe=mdp_grpo {A}.kl_loss_coef=0.001", "kl_loss_coef=null"),
        ("+recipe=grpo algorithm.filter_groups.enable=true", "grpo.dynamic_sampling"),
        ("+recipe=mdp_grpo algorithm.filter_groups.enable=true", "enable=false"),
        ("+recipe=mdp_grpo grpo.dynamic_sampling={max_rounds:3}", "drops tied groups"),
        ("+recipe=dapo +reward.reward_kwargs.overlong_buffer_cfg.enable=true", "twice"),
        ("+recipe=grpo trainer.use_v1=false", "V1 trainer"),
        ("+recipe=grpo grpo.trainer=colocate_async trainer.v1.trainer_mode=sync", "use grpo.trainer"),
        ("+recipe=grpo +data.custom_dataloader._target_=my.Loader", "data.custom_dataloader=.* conflicts"),
        (f"+recipe=grpo grpo.loss=bypass_mode {C}.bypass_mode=true {C}.score_centering=true", "score_centering=true"),
        (f"+recipe=grpo +{A}.policy_loss.rollout_correction.score_centering=true", "score_centering=true"),
        (f"+recipe=grpo {R}.topk_log_probs=8", "topk_log_probs=8"),
        (f"+machine=cpu +recipe=grpo {R}.quantization.linear=FP8_BLOCK", "no quantised weights"),
        (f"+recipe=grpo +{R}.agent.agent_loop_manager_class=my.Manager", "grpo.samplers"),
        ("+recipe=abc_grpo grpo.updates_per_rollout=1", "plain GRPO"),
        (f"+recipe=abc_grpo {A}.ppo_mini_batch_size=1024", "plain GRPO"),
        ("+recipe=abc_grpo data.train_batch_size=6", "multiple of grpo.updates_per_rollout=4"),
        (f"+recipe=grpo grpo.updates_per_rollout=2 {A}.ppo_mini_batch_size=256", "gives 4 updates"),
        (f"+recipe=grpo {R}.n=1", "too few to compare"),
        (f"+recipe=adaptive_grpo {R}.n=2", "nothing to share out"),
        ("+recipe=adaptive_grpo grpo.estimator=pass_at_k", "adaptive may draw only 2"),
        ("+recipe=grpo reward_timeout=0", "reward_timeout=0"),
        ("+recipe=grpo actor_rollout_ref.actor.checkpoint.async_save=true", "could not resume"),
        ("+recipe=grpo grpo.estimator=gae", "critic"),
        ("+recipe=grpo grpo.loss=gspo grpo.aggregation=prompt-mean", "does not exist in verl"),
        (f"+recipe=mdp_grpo {C}.rollout_is=token", "already corrects"),
        (f"+recipe=mdp_grpo {R}.calculate_log_probs=false", "needs its log-probs"),
        (f"+recipe=grpo {C}.bypass_mode=true {C}.rollout_is=token", "grpo.loss=bypass_mode"),
        (f"+recipe=ta_grpo {C}.bypass_mode=true", "two prompts"),
        (f"+recipe=ta_grpo {C}.rollout_is=token", "two prompts"),
        (f"+recipe=ta_grpo {R}.enable_rollout_routing_replay=true", "Router replay"),
        (f"+recipe=dapo {A}.clip_ratio_c=10 trainer.use_v1=false grpo.options.k3.beta=1", "3 problems"),
        (f"+machine=cpu +recipe=grpo {R}.tensor_model_parallel_size=2", "tensor_model_parallel_size=1"),
        ("+machine=cpu +recipe=grpo actor_rollout_ref.model.lora_rank=8", "lora.merge=true"),
        ("+machine=cpu +task=math +recipe=grpo", "data.train_files is not set"),
        (
            "+task=math +recipe=grpo data.train_files=[a.parquet] +ray_kwargs.ray_init.address=local",
            "no file a.val.parquet",
        ),
        (f"+recipe=grpo {R}.n=many {R}.temperature=null {A}.ppo_epochs=0", "3 problems"),
        ("+recipe=dapo reward.reward_model.enable=true", "its own GPUs"),
        ("+papers=dapo data.max_response_length=2048", "buffer=4096 is more than"),
        ("+recipe=grpo grpo.loss=bypass_mode", "needs it"),
        # Drop-in names
        (
            "algorithm.adv_estimator=zscore trainer.v1.trainer_mode=separate_async actor_rollout_ref.model.lora_rank=8",
            "does not send a LoRA adapter",
        ),
        ("algorithm.adv_estimator=zscor", "Did you mean zscore"),
        ("algorithm.adv_estimator=dual_anchor", "column 'n_constraints'.*recipe"),
        (f"algorithm.adv_estimator=zscore {R}.agent.default_agent_loop=mine", "several outputs.*recipe"),
        (f"{A}.policy_loss.loss_mode=k3", "reference log-probs.*recipe"),
        (f"{A}.policy_loss.loss_mode=ppo {C}.bypass_mode=true", "bypass mode.*recipe"),
        (f"{A}.policy_loss.loss_mode=abc {A}.clip_ratio_c=10", "would not apply"),
        (f"{A}.policy_loss.loss_mode=sequence_clip {A}.clip_ratio_low=0.2", "would not apply"),
        (f"{A}.policy_loss.loss_mode=soft_gate {A}.clip_ratio_high=0.28", "would not apply"),
        (f"{A}.policy_loss.loss_mode=abc {A}.clip_ratio_low=2", "less than or equal to 1"),
        (f"{A}.policy_loss.loss_mode=abc {A}.ppo_mini_batch_size=1024", "plain GRPO"),
    ],
)
def test_refusals_name_the_key_to_use(line, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        check(line)
    assert_advice_works(line, refusal.value, check)


def test_a_launch_from_python_is_checked_in_the_actor_that_trains(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_actor_id=lambda: "an actor"))
    assert configured("+recipe=abc_grpo").trainer.v1.trainer_mode == "grpo_sync"
    with pytest.raises(InterpolationResolutionError, match=r"clip_ratio_high=0\.28 conflicts"):
        OmegaConf.resolve(configured(f"+recipe=abc_grpo {A}.clip_ratio_high=0.28"))


def test_an_untested_verl_is_refused_unless_it_is_allowed_by_name(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr("verl.__version__", "0.10.0.dev")
    config = configured(f"+recipe=grpo run_dir={tmp_path}")
    with pytest.raises(SystemExit):
        BeforeRay().on_job_start(config)
    assert "set GRPO_PLUGINS_ALLOW_VERL=0.10.0.dev" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="GRPO_PLUGINS_ALLOW_VERL"):
        checked_launch("grpo", [], tmp_path)
    monkeypatch.setenv("GRPO_PLUGINS_ALLOW_VERL", "0.9.2")
    with pytest.raises(InterpolationResolutionError, match=r"verl 0\.10\.0\.dev is installed"):
        config.trainer.v1.get("trainer_mode")
    monkeypatch.setenv("GRPO_PLUGINS_ALLOW_VERL", "0.10.0.dev")
    method = checked_settings(config)
    describe_run(OmegaConf.masked_copy(config, [key for key in config if key != "hydra"]), method)
    assert json.loads((tmp_path / "run.json").read_text())["untested_verl"] == "0.10.0.dev"


def test_a_run_that_selects_nothing_of_ours_imports_no_check_on_any_verl(monkeypatch):
    monkeypatch.setattr("verl.__version__", "0.10.0.dev")
    for module in ("checks", "local.platform", "local.network"):
        monkeypatch.setitem(sys.modules, f"grpo_plugins.hosts.verl.{module}", None)  # importing it now fails
    for line in ("algorithm.adv_estimator=grpo", "algorithm.adv_estimator=registered_later_by_the_user"):
        assert BeforeRay().on_job_start(configured(line)) is None
    with pytest.raises(SystemExit):
        BeforeRay().on_job_start(configured("algorithm.adv_estimator=zscore"))


@pytest.fixture
def lookalikes(monkeypatch):
    """A third party's copy of each built-in, as `their_NAME`."""

    def renamed(plugin):
        copy = functools.wraps(plugin.function)(lambda *args, **options: plugin.function(*args, **options))
        copy.__name__ = f"their_{plugin.name}"
        return copy

    copies = {hook.removeprefix("grpo_"): list(map(renamed, installed().all(kind))) for kind, hook in HOOKS.items()}
    monkeypatch.setattr(installed(), "_plugins", registry_with(**copies)._plugins)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("grpo.loss=their_abc", "their_abc with one update"),
        (f"grpo.loss=their_ppo {A}.clip_ratio_high=0.3", r"`\+\+grpo.options.their_ppo.clip_high=0.3`"),
        (f"grpo.loss=their_ppo {A}.policy_loss.loss_mode=vanilla {A}.clip_ratio=0.2", None),
        (f"grpo.kl=their_k3 {A}.kl_loss_coef=0.04", None),
        ("grpo.estimator=their_dr_grpo algorithm.norm_adv_by_std_in_grpo=false", None),
        ("grpo.estimator=their_dr_grpo algorithm.norm_adv_by_std_in_grpo=true", "conflicts"),
        ("grpo.shapers=[their_overlong] +reward.reward_kwargs.overlong_buffer_cfg.enable=true", "twice"),
        ("grpo.samplers=[their_adaptive] grpo.estimator=their_pass_at_k", "may draw only 2"),
        (
            f"{R}.name=vllm grpo.samplers=[their_multi_temperature] "
            "+grpo.options.their_multi_temperature.temperatures=[1,3]",
            "not at 3",
        ),
    ],
)
def test_a_third_partys_plugin_gets_the_same_checks(lookalikes, flags, message):
    with pytest.raises(ConfigError, match=message) if message else contextlib.nullcontext():
        check(f"+recipe=grpo {flags}")


def test_the_options_of_a_loss_that_a_plugin_calls_are_in_use(monkeypatch):
    def mine(tokens):
        return ppo(tokens, clip_low=0.1)

    monkeypatch.setattr(installed(), "_plugins", registry_with(losses=[mine])._plugins)
    check(f"+recipe=dapo grpo.loss=mine grpo.options.ppo.clip_high=0.3 {A}.clip_ratio_high=0.3")
    with pytest.raises(ConfigError, match="clip_low has no effect"):
        check("+recipe=dapo grpo.loss=mine grpo.options.ppo.clip_low=0.3")


@pytest.mark.parametrize("name", ["algorithm.adv_estimator=dr_grpo", f"{A}.policy_loss.loss_mode=ppo"])
@pytest.mark.parametrize(
    ("engine", "switch"),
    [
        ("vllm", f"{R}.full_determinism"),
        ("sglang", f"{R}.full_determinism"),
        ("sglang", f"{R}.engine_kwargs.sglang.enable_deterministic_inference"),
    ],
)
def test_a_drop_in_name_is_refused_where_a_groups_samples_would_be_equal(name, engine, switch):
    seeded = f"+machine=fsdp {R}.name={engine} ++{switch}=true"
    with pytest.raises(ConfigError, match=f"cannot have different responses. Add `{switch}=false`"):
        check(f"{seeded} {name}")
    check(f"{seeded} {name} {switch}=false")
    check(f"{seeded} {name} +{R}.agent.agent_loop_manager_class=mine.SeedingManager")
    check(f"{seeded} algorithm.adv_estimator=grpo")  # nothing of ours

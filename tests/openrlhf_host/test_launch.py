"""Command lines, through OpenRLHF's own parser and our checks."""

import re
import shlex
from operator import attrgetter

import pytest
from support import host_case
from support import openrlhf_rig as rig

from grpo_plugins import Method
from grpo_plugins.hosts.openrlhf.conflicts import REPLACED

PAGE = (host_case.ROOT / "docs" / "openrlhf.md").read_text()
FLAG_LINES = {line.split()[2]: line.split() for line in re.findall(r"FLAGS=\$\(grpo-plugins (.*)\)", PAGE)}
[LAUNCH] = re.findall(r"train_ppo_ray \$\{FLAGS:\?\}(.*?)```", PAGE.replace("\\\n", ""), re.DOTALL)


@pytest.fixture
def refusal(line, capsys):
    def launch(recipe, words):
        with pytest.raises(SystemExit) as stopped:
            rig.parse(*line(recipe, rows=[]), *words.split())
        assert stopped.value.code == 2
        return capsys.readouterr().err

    return launch


@pytest.mark.parametrize("recipe", FLAG_LINES)
def test_the_manuals_launch_lines(cli, recipe):
    code, printed = cli(*FLAG_LINES[recipe])
    assert code == 0
    args, method = rig.parse(*printed.split(), *shlex.split(LAUNCH)), Method.from_recipe(recipe)
    assert args.algo.hooks._run.method.config == method.config
    assert args.critic.model_name_or_path is None
    assert (args.algo.kl.init_coef > 0) == method.declares("reference")
    rows = args.rollout.batch_size * args.rollout.n_samples_per_prompt
    assert rows / args.train.batch_size == method.config.updates_per_rollout


def test_a_papers_sizes_are_read_and_its_other_keys_named(cli, capsys):
    args = rig.parse(*cli("openrlhf", "flags", "papers/dapo", "--task", "math")[1].split(), *shlex.split(LAUNCH))
    assert (args.rollout.batch_size, args.train.batch_size, args.rollout.max_new_tokens) == (512, 512, 20480)
    warning = capsys.readouterr().err
    assert "actor_rollout_ref.actor.optim.lr" in warning and "train_batch_size" not in warning


def test_the_defaults_on_record_are_the_parsers():
    args = rig.parse("--reward.remote_url", "reward.py", "--algo.advantage.estimator", "reinforce")
    derived = {"actor.eps_clip_low_high", "rollout.vllm_generate_batch_size"}
    assert {flag for flag, (default, _) in REPLACED.items() if attrgetter(flag)(args) != default} == derived


@pytest.mark.parametrize(
    ("recipe", "words", "message"),
    [
        ("grpo", "--algo.advantage.estimator gae", "needs --algo.advantage.estimator group_norm"),
        ("grpo", "--algo.kl.init_coef 0.01", "needs --algo.kl.init_coef 0."),
        ("grpo", "--algo.kl.use_loss", "needs --algo.kl.use_loss left out"),
        ("mdp_grpo", "--algo.kl.init_coef 0", "needs --algo.kl.init_coef 1"),
        ("mdp_grpo", "--algo.advantage.is_correction_level off", "needs --algo.advantage.is_correction_level token"),
        ("mdp_grpo", "--algo.advantage.is_correction_threshold 5", "is_correction_threshold 2.0"),
        ("ta_grpo", "--algo.advantage.is_correction_level token", "is_correction_level off"),
        ("mdp_grpo", "--algo.dynamic_filtering_enable", "--algo.dynamic_filtering_enable left out"),
        ("grpo", "--train.agent_func_path mine.py", "needs --train.agent_func_path"),
        ("grpo", "--actor.loss_agg_mode=token-mean", "--actor.loss_agg_mode token-mean conflicts"),
        ("dapo", "--actor.eps_clip 0.2", "--actor.eps_clip 0.2 conflicts"),
        ("dapo", "--reward.overlong_buffer_len 4", "Use the shaper overlong"),
        ("abc_grpo", "--actor.dual_clip 3", "--actor.dual_clip 3.0 conflicts"),
        ("grpo", "--train.async_enable", "--train.async_enable conflicts"),
        ("grpo", "--critic.freezing_steps 5", "--critic.freezing_steps 5 conflicts"),
        ("grpo", "--rollout.temperature 0", "must be above 0"),
        ("grpo", "--rollout.max_new_tokens 32", "below --data.max_len 32"),
        ("grpo", "--rollout.n_samples_per_prompt 1", "too few to compare"),
        ("grpo", "--rollout.batch_size 16", "--train.batch_size 32 must be 64"),
        ("dapo", "--rollout.batch_size 6 --train.batch_size 6", "multiple of grpo.updates_per_rollout=4"),
        ("ta_grpo", "--rollout.n_samples_per_prompt 6 --train.batch_size 48", "must be a multiple of 4"),
        ("grpo", "--actor.num_gpus_per_node 3 --train.dynamic_batch_enable", "multiple of 3 data-parallel"),
        ("grpo", "--train.micro_batch_size 5", "--train.micro_batch_size 5"),
        ("grpo", "--reward.remote_url absent.py", "there is no file absent.py"),
        ("grpo", "--reward.remote_url=", "must name a reward"),
        ("grpo", "--data.label_key prompt", "--data.label_key must name"),
        ("grpo", "--data.input_template Q:{}", "--data.input_template has no effect"),
        ("grpo", "--algo.hooks_config gpro", "Did you mean grpo"),
        ("grpo", "--algo.hooks_config adaptive_grpo", "The sampler adaptive varies the group size"),
        ("grpo", "--algo.hooks_config grpo_opd", "distill needs a teacher, which OpenRLHF lacks"),
        ("grpo: {loss: abc}\n", "", "abc with one update and one epoch"),
    ],
)
def test_a_flag_that_defeats_the_method_is_refused(refusal, recipe, words, message):
    assert message in refusal(recipe, words)


def test_all_conflicts_come_at_once(refusal):
    assert "error: 3 problems" in refusal("grpo", "--actor.dual_clip 3 --algo.kl.target 1 --reward.clip_range 0 1")


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("dapo", "--actor.eps_clip_low_high 0.2 0.28 --actor.loss_agg_mode token-mean --algo.advantage.gamma 1"),
        ("mdp_grpo", "--actor.eps_clip 0.2 --algo.kl.estimator k3 --actor.entropy_coef 0.01"),
        ("grpo: {loss: abc}\n", "--train.max_epochs 2"),
    ],
)
def test_flags_that_agree_are_accepted(line, recipe, words):
    assert rig.parse(*line(recipe, rows=[]), *words.split()).algo.hooks._run.rows_per_prompt == 4


@pytest.mark.parametrize(
    ("block", "words", "message"),
    [
        ("{samplers: [adaptive]}", "", "varies the group size"),
        (
            "{samplers: [multi_temperature], options: {multi_temperature: {own_temperature: true}}}",
            "",
            "one temperature",
        ),
        ("{trainer: separate_async}", "", "grpo.trainer=separate_async"),
        ("{loss: gspo}", "", "gspo"),
        ("{updates_per_rollout: 4}", "--prompts 6", "multiple of grpo.updates_per_rollout=4"),
        ("{}", "--task maths", "Did you mean math"),
        ("{}\ndata: {train_batch_size: many}", "", "data.train_batch_size=many must be a whole number"),
        ("{}\ndata: {train_batch_size: '${absent}'}", "", "absent"),
    ],
)
def test_flags_refuses_what_cannot_run(cli, tmp_path, block, words, message):
    (tmp_path / "mine.yaml").write_text(f"grpo: {block}")
    code, output = cli("openrlhf", "flags", tmp_path / "mine.yaml", *words.split())
    assert code == 2 and message in output

"""What `eval` takes from a model, a checkpoint or a run, up to the config that verl would get."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from support.settings import configured

from grpo_plugins.cli.evaluate import evaluate
from grpo_plugins.data.prepare import prepare_dataset
from grpo_plugins.data.settings import MATH_INSTRUCTION, PrepareSettings, Task
from grpo_plugins.errors import ConfigError, DataError
from grpo_plugins.evaluation.references import require_math
from grpo_plugins.evaluation.results import problem_digests
from grpo_plugins.evaluation.settings import EvalSettings
from grpo_plugins.hosts.verl.evaluation.engines import Evaluation
from grpo_plugins.hosts.verl.evaluation.recipe import EvaluationRecipe, check_evaluation, sampling_of
from grpo_plugins.hosts.verl.evaluation.subjects import find_subject, find_subjects
from grpo_plugins.hosts.verl.launch import prepare_launch
from grpo_plugins.hosts.verl.settings import MODEL, ROLLOUT, get, method_of
from grpo_plugins.toys.assets import toy_asset

SECTIONS = ("data", "actor_rollout_ref", "reward", "trainer")
CLUSTER = (
    "+machine=fsdp +task=math +recipe=dapo data.train_files=gone.parquet trainer.nnodes=2 data.max_prompt_length=40 "
    f"data.max_response_length=8 {ROLLOUT}.temperature=0.7 {ROLLOUT}.gpu_memory_utilization=0.8 "
    "+data.apply_chat_template_kwargs.enable_thinking=false"
)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "sums.jsonl").write_text(json.dumps({"question": "What is 1 + 1 ?", "answer": 2}))
    return tmp_path / "sums.jsonl"


@pytest.fixture
def make_run(tmp_path):
    """Checkpoints at steps 2 and 10, whose Hugging Face copies are the toy model."""

    def make(line=CLUSTER, export="actor/huggingface", name="run"):
        run, model = tmp_path / name, toy_asset("toy_math", "model")
        config = configured(f"{line} {MODEL}.path={model}")
        settings = {name: OmegaConf.to_container(config[name], resolve=True) for name in SECTIONS}
        for step in (2, 10):
            checkpoint = run / f"checkpoints/global_step_{step}"
            (checkpoint / "actor").mkdir(parents=True)
            for rank in range(16):
                (checkpoint / f"actor/model_world_size_16_rank_{rank}.pt").touch()
            if export:
                (checkpoint / export).parent.mkdir(exist_ok=True)
                (checkpoint / export).symlink_to(model)
        (run / "checkpoints/latest_checkpointed_iteration.txt").write_text("10")
        (run / "run.json").write_text("{}")
        OmegaConf.save(settings, run / "config.yaml")
        return run

    return make


def engines(name, data, *overrides, **options):
    settings = EvalSettings(files=(data,), overrides=overrides, **{"n": 4, **options})
    return Evaluation(find_subjects(str(name))[0], settings, data.parent).checked_engines(prepare_launch)


def checked(name, data, *overrides, **options):
    (engine,) = engines(name, data, *overrides, **options)
    return engine.launch.config


def test_a_run_a_checkpoint_and_a_model_are_told_apart(make_run, tmp_path):
    run = make_run(export="actor/model/huggingface")
    for name, step in [
        ("", 10),
        ("checkpoints", 10),
        ("checkpoints/global_step_2", 2),
        ("checkpoints/global_step_2/actor", 2),
    ]:
        subject = find_subject(str(run / name))
        export = run / f"checkpoints/global_step_{step}/actor/model/huggingface"
        assert (subject.run, subject.step, subject.weights) == (run, step, str(export))
    assert find_subject("Qwen/Qwen3-4B").model == "Qwen/Qwen3-4B"
    for name, message in [(tmp_path, "holds no model"), (tmp_path / "typo", "is not a folder")]:
        with pytest.raises(ConfigError, match=message):
            find_subject(str(name))
    (run / "checkpoints/latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(ConfigError, match="has saved no checkpoint"):
        find_subject(str(run))


def test_a_runs_key_is_read_from_the_environment_again(make_run, data, monkeypatch):
    (reward := data.with_name("mine.py")).write_text("def compute_score(**_): return 1")
    run = make_run(
        f"{CLUSTER} reward.custom_reward_function.path={reward} reward.custom_reward_function.name=compute_score"
    )
    key = "reward.custom_reward_function.reward_kwargs.api_key"
    settings = OmegaConf.load(run / "config.yaml")
    OmegaConf.update(settings, key, "${oc.env:JUDGE_API_KEY}")
    OmegaConf.save(settings, run / "config.yaml")
    monkeypatch.delenv("JUDGE_API_KEY", raising=False)
    with pytest.raises(ConfigError, match="JUDGE_API_KEY' not found"):
        checked(run, data)
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789")
    assert get(checked(run, data), key) == "sk-0123456789"
    assert not [path for path in data.parent.rglob("*.yaml") if "sk-0123456789" in path.read_text()]


def test_a_run_that_was_trained_on_turns_adds_up_their_rewards_here_too(make_run, data):
    run = make_run()
    with (run / "config.yaml").open("a") as file:
        file.write("grpo: {estimator: gigpo}")
    assert method_of(checked(run, data)).turn_readers


def test_a_clusters_run_supplies_its_engine_and_prompt_settings_but_not_its_method(make_run, data):
    config = checked(make_run(), data, "data.max_response_length=12", f"{ROLLOUT}.top_p=0.9")
    rollout = config.actor_rollout_ref.rollout
    assert (rollout.name, rollout.gpu_memory_utilization, rollout.max_model_len) == ("vllm", 0.8, 52)
    assert sampling_of(config) == {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "max_tokens": 12}
    assert (config.trainer.nnodes, config.data.apply_chat_template_kwargs) == (2, {"enable_thinking": False})
    assert get(config, f"{MODEL}.path").endswith("global_step_10/actor/huggingface")
    assert (config.grpo.dynamic_sampling, config.trainer.val_only, rollout.val_kwargs.n) == (None, True, 4)


def test_a_runs_own_reward_and_validation_sampling_move_to_another_machine(make_run, data):
    toy = (
        "reward.custom_reward_function.path=pkg://grpo_plugins.toys.arithmetic reward.custom_reward_function.name=score"
    )
    run = make_run(f"{CLUSTER} {toy} {ROLLOUT}.val_kwargs.temperature=0.6 {ROLLOUT}.val_kwargs.top_p=0.95")
    (engine,) = engines(run, data, "+machine=cpu")
    config = engine.launch.config
    assert engine.conditions["reward"] == "score in grpo_plugins.toys.arithmetic"
    assert not [word for word in engine.command if "task=" in word]
    assert (config.reward.custom_reward_function.name, get(config, f"{ROLLOUT}.name")) == ("score", "transformers")
    assert sampling_of(config) == {"temperature": 0.6, "top_p": 0.95, "top_k": -1, "max_tokens": 8}
    assert EvaluationRecipe(find_subject(str(run)), EvalSettings(files=(data,), n=1, task="math")).task == Task.math


def test_a_checkpoint_in_the_engines_format_needs_the_same_ranks(make_run, data):
    run = make_run(export=None)
    with pytest.raises(ConfigError, match="saved by 16 ranks, and cannot be loaded by 8"):
        checked(run, data, "trainer.nnodes=1")
    with pytest.raises(ConfigError, match=r"Leave out \+machine"):
        checked(run, data, "+machine=cpu")


def test_a_lora_run_keeps_its_adapter_on_its_own_machine_and_moves_as_the_merged_copy(make_run, data):
    run = make_run(f"{CLUSTER} {MODEL}.lora_rank=4 {MODEL}.lora_adapter_path=first_adapter")
    assert find_subject(str(run)).shards == run / "checkpoints/global_step_10/actor"
    model = checked(run, data, "trainer.nnodes=1").actor_rollout_ref.model
    assert (model.lora_rank, model.lora_adapter_path) == (0, None)
    assert model.path.endswith("global_step_10/actor/huggingface")


def test_a_copy_with_an_unmerged_adapter_is_not_the_model(make_run, data):
    run = make_run(f"{CLUSTER} {MODEL}.lora_rank=4", export=None)
    (export := run / "checkpoints/global_step_10/actor/huggingface").mkdir()
    save_file({"base_model.model.q_proj.lora_A.default.weight": torch.zeros(1)}, export / "model.safetensors")
    with pytest.raises(ConfigError, match=r"Leave out \+machine"):
        checked(run, data, "+machine=cpu")


def test_a_model_is_sampled_greedily_only_once(data):
    model = toy_asset("toy_math", "model")
    config = checked(model, data, n=1, temperature=0)
    assert sampling_of(config) == {"temperature": 0, "top_p": 1, "top_k": -1, "max_tokens": 3072}
    config.actor_rollout_ref.rollout.val_kwargs.n = 4
    with pytest.raises(ConfigError, match="Pass --n 1"):
        check_evaluation(config, find_subject(str(model)))


@pytest.mark.parametrize("override", ["data.val_files=x", f"{ROLLOUT}.n=4", "grpo.loss=abc", f"{MODEL}.path=x"])
def test_an_override_that_would_be_ignored_is_refused(data, override):
    with pytest.raises(ConfigError, match="Leave out"):
        EvaluationRecipe(find_subject("any"), EvalSettings(files=(data,), n=1, overrides=(override,)))


def test_nothing_is_written_into_the_run_or_over_earlier_results(make_run, data, tmp_path):
    run = make_run()
    with pytest.raises(ConfigError, match="never changes"):
        evaluate(str(run), data=[data], out=run / "eval")
    assert not (run / "eval").exists()
    (tmp_path / "eval.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"already holds eval\.json"):
        evaluate(str(run), data=[data], out=tmp_path)


def test_a_sweeps_runs_and_their_base_share_an_engine_and_the_longest_limit(make_run, data, tmp_path):
    make_run(f"{CLUSTER} actor_rollout_ref.actor.fsdp_config.seed=1", name="sweep/base/seed-1")
    make_run(f"{CLUSTER} data.max_response_length=20", name="sweep/long/seed-1")
    (make_run(name="sweep/long/seed-2") / "sweep.json").write_text("{}")
    assert "seed-2, which has not finished" in find_subjects(str(tmp_path / "sweep"))[1][0]
    (engine,) = engines(tmp_path / "sweep", data)
    assert list(engine.generations) == ["base-2", "base/seed-1", "long/seed-1"]
    assert engine.conditions["sampling"]["max_tokens"] == 20
    shards = [each.shards for each in engine.launch.config.evaluation.weights]
    assert shards == [
        None,
        *(f"{tmp_path}/sweep/{arm}/seed-1/checkpoints/global_step_10/actor" for arm in ("base", "long")),
    ]


def test_runs_that_sample_in_different_ways_are_not_evaluated_so(make_run, data, tmp_path):
    make_run(name="sweep/cold/seed-1")
    make_run(f"{CLUSTER} {ROLLOUT}.temperature=1.2", name="sweep/hot/seed-1")
    with pytest.raises(ConfigError, match="cold/seed-1 and hot/seed-1 were trained with different temperature"):
        engines(tmp_path / "sweep", data)


def worded(data, name, **options):
    out = data.with_name(f"{name}.parquet")
    prepare_dataset(str(data), out, PrepareSettings(task="math", val_fraction=0, **options))
    return out


def asked(folder):
    """The messages of the one problem that verl would be given."""
    (file,) = folder.glob("verl/problems*.parquet")
    (prompt,) = pq.read_table(file)["prompt"].to_pylist()
    return [message["content"] for message in prompt]


def test_raw_problems_are_worded_as_a_sweep_was_trained_and_the_results_say_so(make_run, data, tmp_path):
    brief = worded(data, "brief", instruction="Box it .", system_prompt="Add .")
    make_run(f"{CLUSTER} data.train_files={brief}", name="sweep/brief/seed-1")
    plain = make_run(f"{CLUSTER} data.train_files={worded(data, 'plain')}", name="plain")
    response = {"uid": "a", "source": "sums", "score": 1, "acc": 1, "length": 1, "truncated": False, "failed": False}

    def results(name):
        (out := tmp_path / "evals" / name).mkdir(parents=True)
        evaluation = Evaluation(find_subjects(str(tmp_path / name))[0], EvalSettings(files=(data,), n=1), out)
        (engine,) = evaluation.checked_engines(prepare_launch)
        for path in engine.generations.values():
            path.write_text(json.dumps(response) + "\n")
        return asked(out), evaluation.write_results(engine)

    messages, ours = results("sweep")
    assert messages == ["Add .", "What is 1 + 1 ?\n\nBox it ."]
    assert "`Box it .` and the system prompt `Add .`, as in the training data" in str(ours["base"]["notes"])
    messages, theirs = results("plain")
    assert messages == [f"What is 1 + 1 ?\n\n{MATH_INSTRUCTION}"]
    contents = [each["sources"]["sums"]["content"] for each in (ours["base"], ours["brief/seed-1"], theirs[""])]
    assert contents[0] == contents[1] != contents[2]

    plain.rename(tmp_path / "sweep/plain")
    with pytest.raises(ConfigError, match=r"(?s)word raw problems differently.*brief/seed-1: .*Box it"):
        engines(tmp_path / "sweep", data)
    assert Evaluation(find_subjects(str(tmp_path / "sweep"))[0], EvalSettings(files=(brief,), n=1), tmp_path)


def test_only_data_for_the_same_reward_lends_its_wording(make_run, data, tmp_path):
    sums, other = worded(data, "own", instruction="Box it ."), worded(data, "other", instruction="Write code .")
    run = make_run(f"{CLUSTER} data.train_files={other} reward.custom_reward_function.name=code")
    engines(run, data, task="math")
    assert asked(tmp_path) == [f"What is 1 + 1 ?\n\n{MATH_INSTRUCTION}"]
    (tmp_path / "verl/problems.parquet").unlink()
    run = make_run(CLUSTER.replace("+task=math ", ""), name="mixture")
    with (run / "config.yaml").open("a") as file:
        file.write(f"sources: {{a: {{files: {sums}, reward: math}}, b: {{files: {other}, reward: code}}}}")
    engines(run, data)
    assert asked(tmp_path) == ["What is 1 + 1 ?\n\nBox it ."]


def test_a_toy_run_finds_its_files_after_their_folder_has_gone(make_run):
    gone = "/gone/grpo-plugins/toy_math-0123456789ab/val.parquet"
    subject = find_subject(str(make_run(f"{CLUSTER} data.val_files={gone}")))
    assert subject.validation_files() == (toy_asset("toy_math", "val.parquet"),)


def problems(*references, **columns):
    row = {"prompt": [{"role": "user", "content": "?"}], "data_source": "set", "eval_source": "set", **columns}
    return pa.Table.from_pylist([row | {"reward_model": {"ground_truth": reference}} for reference in references])


@pytest.mark.parametrize(
    "table",
    [
        problems('["assert add(1, 2) == 3"]'),
        problems('[{"input": "1 2", "output": "3"}]'),
        problems("def add(a, b):\n    return a + b"),
        problems("The writer should weigh both sides, give an example of each, and then decide."),
        problems("Paris", ability="fact-reasoning"),
        problems("15", data_source="toy_math"),
    ],
)
def test_other_problems_are_not_graded_as_math_unasked(table):
    with pytest.raises(DataError, match="do not look like math"):
        require_math(table, ["math", "toy_math"])


def test_the_math_reward_grades_other_problems_only_if_it_is_named(data):
    model = toy_asset("toy_math", "model")
    require_math(problems(r"\frac{1}{2}", r"\{1, 2\}", r"\text{Evelyn}", ability="MATH"), ["math"])
    pq.write_table(problems("assert f(1) == 2"), code := data.with_name("code.parquet"))
    with pytest.raises(DataError, match="do not look like math"):
        engines(model, code)
    assert engines(model, code, task="math")[0].conditions["reward"] == "math"


def test_a_prepared_file_brings_its_tasks_reward(data):
    pq.write_table(problems("15", data_source="toy_math"), toy := data.with_name("toy.parquet"))
    assert EvaluationRecipe(find_subject("any"), EvalSettings(files=(toy,), n=1)).overrides == ["+task=toy_math"]
    with pytest.raises(ConfigError, match="one at a time"):
        EvaluationRecipe(find_subject("any"), EvalSettings(files=(toy, data), n=1))


def test_problems_are_known_by_their_content_in_any_order():
    digests = [problem_digests(problems(*references))["set"] for references in ("12", "21", "13")]
    assert digests[0] == digests[1] != digests[2]

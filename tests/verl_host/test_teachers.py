"""What is known of a run's teacher before Ray starts, and where a hint goes in a prompt."""

import pytest
from support.models import larger_model, random_model, save_setup
from support.settings import assert_advice_works, configured
from support.teacher_cases import word_tokenizer
from transformers import AutoTokenizer

from grpo_plugins import DataError, GrpoError
from grpo_plugins.hosts.verl.checks.preflight import checked_settings, preflight
from grpo_plugins.hosts.verl.run.resuming import description
from grpo_plugins.hosts.verl.settings import method_of
from grpo_plugins.hosts.verl.teacher.hints import HintedPrompts
from grpo_plugins.hosts.verl.teacher.model import with_teacher_as_model

MODEL, ROLLOUT, LOSS = "actor_rollout_ref.model", "actor_rollout_ref.rollout", "distillation.distillation_loss"
SERVER = "distillation.teacher_models.teacher_model.model_path"
SERVERS = f"distillation.enabled=true distillation.nnodes=1 {SERVER}=big"
VERLS_EXAMPLE = f"{LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=true {LOSS}.use_task_rewards=false"


def check(line):
    return checked_settings(configured(f"+machine=fsdp {line}"))


@pytest.mark.parametrize(
    "line",
    [
        "+recipe=rlsd",
        "+recipe=rlsd grpo.teacher.model=big",
        f"+recipe=grpo_opd grpo.teacher.model=big grpo.kl=k3 {MODEL}.lora_rank=8 {ROLLOUT}.temperature=0.6",
        f"+recipe=grpo_opd {SERVERS}",
        f"+recipe=opd {SERVERS} {VERLS_EXAMPLE} {LOSS}.loss_max_clamp=10 grpo.options.distill.clamp=10",
    ],
)
def test_a_run_with_one_teacher_is_accepted(line):
    assert check(line).declares("teacher")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("+recipe=opd", "distill needs a teacher"),
        (f"+recipe=grpo {SERVERS}", "reads no teacher"),
        (f"+recipe=opd {SERVERS} grpo.teacher.model=big", "each name a teacher"),
        (f"+recipe=rlsd {SERVERS}", "before show_solution can give it a hint"),
        (f"+recipe=opd {SERVERS} {ROLLOUT}.temperature=0.6", "score at temperature 1"),
        (f"+recipe=opd {SERVERS} {LOSS}.loss_mode=forward_kl_topk {LOSS}.use_policy_gradient=true", "forward_kl_topk"),
        (f"+recipe=grpo_opd {SERVERS} {VERLS_EXAMPLE}", "use_task_rewards=false conflicts"),
        (f"+recipe=opd {SERVERS} {LOSS}.loss_max_clamp=10", "loss_max_clamp=10 conflicts"),
        ("+recipe=opd distillation.enabled=true distillation.nnodes=1", "model_path must be specified"),
        ("+recipe=opd grpo.teacher.model=big actor_rollout_ref.ref.log_prob_max_token_len_per_gpu=9", "cannot hold"),
    ],
)
def test_any_other_is_refused(line, message):
    with pytest.raises(GrpoError, match=message) as refusal:
        check(line)
    assert_advice_works(line, refusal.value, check)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    models = {"student": random_model(), "larger": larger_model(), "fewer": random_model(vocab_size=40)}
    for name, model in (models | {"other": random_model(), "short": random_model(max_position_embeddings=99)}).items():
        save_setup(folder / name, model)
    word_tokenizer(folder)
    AutoTokenizer.from_pretrained(folder / "words").save_pretrained(folder / "other/model")
    return folder


def read_inputs(folder, flags):
    data = folder / "student/data.parquet"  # it has nothing but prompts
    files = f"{MODEL}.path={folder}/student/model data.train_files={data} data.val_files={data}"
    preflight(configured(f"+machine=cpu {files} data.train_batch_size=8 {flags}"))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ("other", "another vocabulary: the id of '<unknown>'"),
        ("fewer", "vocabulary of 40"),
        ("short", "context of 99"),
        ("gone", "load grpo.teacher"),
    ],
)
def test_a_teacher_that_cannot_score_the_students_tokens_is_refused(folder, teacher, message):
    with pytest.raises(GrpoError, match=message):
        read_inputs(folder, f"+recipe=opd grpo.teacher.model={folder}/{teacher}/model")


def test_only_opd_takes_data_with_no_answers(folder):
    read_inputs(folder, f"+recipe=opd grpo.teacher.model={folder}/larger/model")
    with pytest.raises(GrpoError, match="has no column 'data_source'"):
        read_inputs(folder, f"+recipe=grpo_opd grpo.teacher.model={folder}/larger/model")


def test_the_teacher_takes_nothing_that_describes_the_student():
    students = f"{MODEL}.lora_rank=8 {MODEL}.hf_config_path=small +{MODEL}.override_config.num_hidden_layers=2"
    config = configured(f"+machine=cpu +recipe=opd {students}")
    model = with_teacher_as_model(config, "big").actor_rollout_ref.model
    assert (model.path, model.lora_rank, model.hf_config_path) == ("big", 0, None)
    assert model.override_config == {"attn_implementation": "sdpa"}
    assert config.actor_rollout_ref.model.lora_rank == 8


@pytest.mark.parametrize(("flags", "key"), [("", "grpo.teacher.model"), (SERVERS, SERVER)])
def test_a_checkpoint_records_its_teacher(flags, key):
    first, second = (configured(f"+machine=fsdp +recipe=opd {flags} {key}={name}") for name in ("one", "two"))
    assert description(first, method_of(first)) != description(second, method_of(second))


def as_tokens(messages):
    """Each character is a token, but `.` and a space after it merge into `!`."""
    text = "".join(f"[{message['content']}]" for message in messages) + ">"
    return [*text.replace(". ", "!").encode()]


@pytest.mark.parametrize(
    ("questions", "prompt", "expected"),
    [
        (["Why?"], "[Why?]>", "[Why? So]>"),
        (["Add."], "[Add.]>", "[Add!So]>"),
        (["Why?"], "tools[Why?]>turn[result]>", "tools[Why? So]>turn[result]>"),
        (["a, why?", "b, why?"], "tools[a, why?][b, why?]>", "tools[a, why?][b, why? So]>"),
    ],
    ids=["plain", "tokens merge", "tools and turns", "few-shot"],
)
def test_a_hint_goes_at_the_end_of_the_question(questions, prompt, expected):
    messages = [{"role": "user", "content": question} for question in questions]
    assert bytes(HintedPrompts(as_tokens).of([*prompt.encode()], messages, " So")).decode() == expected


def test_a_hint_with_no_place_stops_the_run():
    prompts = HintedPrompts(as_tokens)
    with pytest.raises(DataError, match="built its own prompt"):
        prompts.of([*b"[Other]>"], [{"role": "user", "content": "Why?"}], " So")
    with pytest.raises(DataError, match="multimodal"):
        prompts.of([1], [{"role": "user", "content": [{"type": "image"}]}], " So")

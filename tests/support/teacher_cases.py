"""Distillation on a rig: teachers of another shape, the student as its own teacher, and verl's own loss."""

from dataclasses import replace
from functools import partial

import ray
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.models import larger_model, save_setup

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
HINT = ["grpo.options.show_solution.before=' w7 '", "grpo.options.show_solution.after=' w8'"]
ANSWER_STARTS = 3
"""The token with which the chat template of `word_tokenizer` ends."""


def larger_teacher(folder):
    save_setup(folder / "teacher", larger_model())
    return f"grpo.teacher.model={folder / 'teacher/model'}"


def word_tokenizer(folder):
    """Token n is the word wN."""
    words = {"<pad>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, 50)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}w3"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=template
    ).save_pretrained(folder / "words")
    return f"actor_rollout_ref.model.tokenizer_path={folder / 'words'}"


def in_words(rows):
    """Each row has messages, which give its prompt, and an answer. Group 0 has no answer."""
    return [
        replace(
            row,
            prompt=[*row.prompt, ANSWER_STARTS],
            stored={
                "raw_prompt": [{"role": "user", "content": " ".join(f"w{token}" for token in row.prompt)}],
                "reward_model": {"ground_truth": f"w{20 + row.group}" if row.group else ""},
            },
        )
        for row in rows
    ]


def with_answer_shown(row):
    return replace(row, prompt=[*row.prompt[:-1], 7, 20 + row.group, 8, ANSWER_STARTS]) if row.group else row


@torch.no_grad()
def plain_log_probs(model, row, temperature=1.0):
    """They cover the whole sequence: position i scores token i + 1, and the last scores nothing."""
    tokens = torch.tensor(row.prompt + row.response)
    return (model(tokens[None]).logits[0] / temperature).log_softmax(-1).gather(1, tokens.roll(-1)[:, None])


def with_teacher(rig, trainer):
    """Loads the trainer's teacher in the place of any earlier one. The result will hold what that teacher scored."""
    from grpo_plugins.hosts.verl.teacher.scoring import Teacher

    def forget(colocated):
        for worker in colocated.worker_dict.values():
            for registered in worker.get_dispatch_collect().values():
                registered.pop("teacher", None)

    workers, found, update_actor = trainer.actor_rollout_wg, {}, trainer._update_actor
    ray.get([worker.__ray_call__.remote(forget) for worker in workers.workers])
    workers._dispatch_info.pop("teacher", None)
    workers._collect_info.pop("teacher", None)
    trainer.teacher = Teacher(trainer.config, trainer.method, workers)

    def note_and_update(*args, **kwargs):
        rows = trainer._step.plan.rows()
        scores = trainer._step._stored.fetch("teacher_log_probs", rows=rows)["teacher_log_probs"].unbind()
        found["teacher"] = {row: values.clone() for row, values in zip(rows.tolist(), scores, strict=True)}
        found["savings"] = trainer.teacher.savings.lean_head.on, trainer.teacher.savings.shared_prompts.on
        return update_actor(*args, **kwargs)

    trainer._update_actor = note_and_update
    return found


def with_verls_loss(rig, trainer, **settings):
    from verl.trainer.distillation import distillation_ppo_loss
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.config import DistillationConfig, DistillationLossConfig

    loss = DistillationLossConfig(loss_mode="k1", use_policy_gradient=True, **settings)
    actor = omega_conf_to_dataclass(trainer.config.actor_rollout_ref.actor)
    theirs = partial(
        distillation_ppo_loss, config=actor, distillation_config=DistillationConfig(distillation_loss=loss)
    )
    trainer.actor_rollout_wg.set_loss_fn(theirs)
    return {}


def run_all(run, folder, rows, verl, static):
    """`run` is that of gradient_cases. `verl` has stock verl's flags, and `static` those for small micro-batches."""
    teacher, model, everything = larger_teacher(folder), larger_model(), "grpo.skip_dead_work=false"
    served = [replace(row, stored={"teacher_logprobs": plain_log_probs(model, row)}) for row in rows]
    clamp = "grpo.options.distill.clamp=2"
    run("opd/ours", ["recipe=opd", teacher, clamp], prepare=with_teacher)
    alone = partial(with_verls_loss, use_task_rewards=False, loss_max_clamp=2)
    run("opd/stock", verl, stock=True, rows=served, prepare=alone)
    mixed = ["recipe=grpo_opd", "grpo.aggregation=token-mean", "grpo.options.distill.beta=0.3"]
    run("grpo_opd/ours", [*mixed, teacher], prepare=with_teacher)
    run("grpo_opd/stock", verl, stock=True, rows=served, prepare=partial(with_verls_loss, distillation_loss_coef=0.3))

    with_kl = [*mixed, teacher, "grpo.kl=k3", "grpo.updates_per_rollout=2", f"{ROLLOUT}.temperature=0.5"]
    run("teacher_and_kl/on", [*with_kl, *static], prepare=with_teacher)
    run("teacher_and_kl/off", [*with_kl, everything], prepare=with_teacher)
    rlsd = ["recipe=rlsd", word_tokenizer(folder), *HINT, "grpo.updates_per_rollout=2"]
    run("rlsd/on", rlsd, rows=in_words(rows), prepare=with_teacher)
    run("rlsd/off", [*rlsd, everything], rows=in_words(rows), prepare=with_teacher)


def assert_scored_as_plain(result, model, rows, temperature=1.0):
    """The teacher's log-prob of every trained token is what `transformers` gives."""
    rows = sorted(rows, key=lambda row: (row.group, row.draw))
    assert result["teacher"]
    for number, found in result["teacher"].items():
        row = rows[number]
        expected, mask = (
            plain_log_probs(model, row, temperature)[len(row.prompt) - 1 : -1, 0],
            torch.tensor(row.mask) > 0,
        )
        torch.testing.assert_close(found[mask], expected[mask], atol=2e-5, rtol=1e-5)

"""A teacher of another shape on either engine, and beside a student with a LoRA adapter."""

from engines.megatron_cases import ADAM, FLOAT32, MODELS, on_megatron, split
from engines.rebuilding import rebuilt
from engines.recording import learn
from support.gradient_cases import make_rows
from support.models import save_setup
from support.teacher_cases import larger_teacher, with_teacher

LORA = ("actor_rollout_ref.model.lora_rank=4", "actor_rollout_ref.model.lora.merge=true")
SPLITS = ("tensor_model", "pipeline_model")


def _taught(rig, folder):
    trainer = rig.learner("recipe=grpo_opd", larger_teacher(folder), "grpo.updates_per_rollout=2")
    scores = with_teacher(rig, trainer)
    return learn(rig, trainer, make_rows()) | scores


def on_fsdp(rig, folder, common, *flags):
    student = save_setup(folder / "llama", MODELS["llama"]())
    return _taught(rebuilt(rig, "+machine=cpu", *common, *ADAM["fsdp"], *student, *flags), folder)


def split_on_megatron(rig, folder, common, kind):
    return _taught(on_megatron(rig, folder, common, *FLOAT32, split(kind)), folder)

"""The trainer that `eval` runs: verl's set-up, and then our generation in the place of its validation."""

from verl.trainer.ppo.v1 import register_trainer

from grpo_plugins.hosts.verl.evaluation.generate import write_generations
from grpo_plugins.hosts.verl.trainer import GrpoTrainer

EVALUATION_TRAINER = "grpo_evaluation"


@register_trainer(EVALUATION_TRAINER)
class EvaluationTrainer(GrpoTrainer):
    def _validate(self) -> dict[str, float]:
        return write_generations(self)

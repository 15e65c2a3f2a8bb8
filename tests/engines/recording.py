"""Records each optimiser step's gradient on either engine, whole and under Hugging Face's names."""

from dataclasses import replace

import torch


def all_tied(rows):
    return [replace(row, reward=1.0) for row in rows]


def learn(rig, trainer, rows):
    """One rollout's updates, from the first weights."""
    rig.on_workers(_restart)
    metrics, _ = rig.learn(trainer, rows)
    gradients = rig.on_workers(lambda worker: worker.gradients)[0]
    metrics = {name: float(value) for name, value in metrics.items()}
    return {"gradients": gradients, "metrics": metrics, "lean_head": trainer.savings.lean_head.on}


def _restart(worker):
    engine = worker.engine
    on_megatron = engine.engine_config.strategy == "megatron"
    modules = engine.module if on_megatron else [engine.module]
    weights = [weight for module in modules for weight in module.parameters()]
    with engine.train_mode(), torch.no_grad():
        if not hasattr(worker, "first_weights"):
            # Away from the reference model, so that a KL term has a gradient from the first step.
            worker.first_weights = [1.1 * weight for weight in weights]
            _record_before_steps(worker, _megatron_gradient if on_megatron else _fsdp_gradient)
        for weight, first in zip(weights, worker.first_weights, strict=True):
            weight.copy_(first)
    adams = [part.optimizer for part in engine.optimizer.chained_optimizers] if on_megatron else [engine.optimizer]
    for adam in adams:
        adam.state.clear()
    worker.gradients = []


def _record_before_steps(worker, gradient_of):
    step = worker.engine.optimizer_step

    def record_and_step():
        worker.gradients.append(gradient_of(worker.engine))
        return step()

    worker.engine.optimizer_step = record_and_step


def _fsdp_gradient(engine):
    weights = engine.module.named_parameters()
    return {name: weight.grad.full_tensor().clone() for name, weight in weights if weight.grad is not None}


@torch.no_grad()
def _megatron_gradient(engine):
    """Bridge gathers and renames weights alone, so for a moment the gradient takes their place."""
    buffers = [buffer for chunk in engine.module for buffer in (*chunk.buffers, *chunk.expert_parallel_buffers)]
    weights = [buffer.param_data.clone() for buffer in buffers]
    for buffer in buffers:
        ranks = buffer.data_parallel_group
        for bucket in buffer.buckets:  # each data-parallel rank holds the sum for its own slice only
            own_slice = bucket.grad_data.chunk(ranks.size())[ranks.rank()]
            torch.distributed.all_gather(list(bucket.param_data.chunk(ranks.size())), own_slice, ranks)
    exported = engine.bridge.export_hf_weights(engine.module, show_progress=False)
    gradient = {name: values.clone() for name, values in exported}
    for buffer, saved in zip(buffers, weights, strict=True):
        buffer.param_data.copy_(saved)
    return gradient


def assert_same_gradients(found, expected):
    """At every step, to a relative error of 1e-5."""
    assert len(found["gradients"]) == len(expected["gradients"])
    assert any(values.any() for values in expected["gradients"][0].values())
    for ours, theirs in zip(found["gradients"], expected["gradients"], strict=True):
        ours, theirs = (torch.cat([step[name].flatten() for name in theirs]) for step in (ours, theirs))
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def assert_a_step_with_nothing_to_learn(result):
    assert result["gradients"]
    assert not any(values.any() for step in result["gradients"] for values in step.values())
    assert result["metrics"]["actor/grad_norm"] == 0

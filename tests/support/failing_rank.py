"""Imported by the learner's workers, it makes the second rank fail in its fifth old-policy pass."""

import itertools

import torch

from grpo_plugins.hosts.verl.learner.worker import PlannedWorker

_infer_batch, _passes = PlannedWorker.infer_batch, itertools.count(1)


def infer_batch(self, data):
    if next(_passes) == 5 and torch.distributed.get_rank() == 1:
        raise torch.OutOfMemoryError("out of memory in the old-policy pass")
    return _infer_batch(self, data)


PlannedWorker.infer_batch = infer_batch

"""megatron-core names CUDA in its code. In the process that calls `answer_on_the_cpu`, that means the CPU."""

import logging
import os
from contextlib import nullcontext
from functools import cache

import torch
from megatron.core.tensor_parallel import random as megatron_random
from megatron.core.transformer.moe import token_dispatcher
from verl.utils import megatron_utils
from verl.workers.engine import base
from verl.workers.engine.megatron import transformer_impl

DEVICE_NAME = "cpu:0"
"""verl tells loading from offloading by the name. With this one, the actor's buffers really are freed and refilled."""


@cache
def answer_on_the_cpu():
    torch.compiler.set_stance("force_eager")  # compiling Megatron's small kernels would take minutes
    _tensors()
    _streams()
    _random_states()
    _offloading()


def _tensors():
    def ignoring_cuda(create):
        def create_on_cpu(*args, device=None, pin_memory=False, **kwargs):
            return create(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

        return create_on_cpu

    for create in (torch.empty, torch.ones, torch.tensor, torch.zeros):
        setattr(torch, create.__name__, ignoring_cuda(create))
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self

    real_type = torch.Tensor.type

    def cuda_type(tensor, dtype=None):
        """The optimiser sorts weights by names such as `torch.cuda.FloatTensor`."""
        return real_type(tensor).replace(".", ".cuda.") if dtype is None else real_type(tensor, dtype)

    torch.Tensor.type = cuda_type

    def to_host(values, as_numpy=False, record_stream=False):
        """Megatron's own converts the experts' token counts only when they are on a GPU."""
        return values.numpy() if as_numpy and torch.is_tensor(values) else values

    token_dispatcher.maybe_move_tensor_to_cpu = to_host


class Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()


def _streams():
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.synchronize = torch.cpu.synchronize
    torch.cuda.stream = nullcontext


def _random_states():
    """Megatron's tracker, which replays dropout under recomputation, gets the CPU's generator."""

    def get_state(*args, **kwargs):
        return torch.get_rng_state()

    def set_state(state, *args, **kwargs):
        torch.set_rng_state(state)

    torch.cuda.manual_seed = torch.default_generator.manual_seed
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = get_state
    torch.cuda.set_rng_state = megatron_random._set_cuda_rng_state = set_state
    logging.getLogger(megatron_random.__name__).setLevel(logging.ERROR)  # it warns when the CPU's state moves


def _offloading():
    base.get_device_name = transformer_impl.get_device_name = lambda: DEVICE_NAME
    os.environ["VERL_ENGINE_DEVICE"] = "cpu"  # engines stay registered under the plain name
    # The reference model is moved, not copied, and here a move returns the same memory.
    megatron_utils._can_safely_resize_storage = lambda tensor: False

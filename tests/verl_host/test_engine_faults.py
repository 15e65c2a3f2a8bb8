"""Faults of verl's FSDP engine that spoil a run in silence: those that we mend, and those that verl has mended."""

import sys
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from verl.models.transformers.qwen3_5 import qwen3_5_gated_delta_net_forward as verls_forward
from verl.utils.fsdp_utils import offload_fsdp2_model_to_cpu

from grpo_plugins.hosts.verl.learner.lean.delta_net import CONVOLUTION, DELTA_RULE, separate_packed_rows


@pytest.fixture
def layer():
    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    sizes = {"hidden_size": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    return Qwen3_5GatedDeltaNet(AutoConfig.for_model("qwen3_5_text", **heads, **sizes), 0)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(module, source):
        path = tmp_path.joinpath(*module.split("."), "__init__.py")
        path.parent.mkdir(parents=True)
        path.write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in ("fla", "causal_conv1d")]:
        del sys.modules[name]


def leak(layer):
    hidden = torch.randn(1, 12, 16)
    packed = verls_forward(layer, hidden, cu_seqlens=torch.tensor([0, 5, 12]))
    return (packed[:, 5:] - layer(hidden[:, 5:])).abs().max()


@pytest.mark.parametrize("broken", [[], [CONVOLUTION], [DELTA_RULE], [CONVOLUTION, DELTA_RULE]])
def test_qwen3_5s_packed_rows_stay_apart_where_kernels_are_absent_or_do_not_import(layer, install, broken):
    for module, _ in broken:
        install(module, "raise OSError('undefined symbol')")
    assert leak(layer) > 1e-3
    separate_packed_rows(layer)
    assert leak(layer) < 1e-6


@pytest.mark.parametrize("kernel", [CONVOLUTION, DELTA_RULE])
def test_a_kernel_that_imports_is_used(layer, install, kernel):
    module, name = kernel
    install(module, f"def {name}(): ...")
    separate_packed_rows(layer)
    assert getattr(layer, name) is getattr(import_module(module), name)


def test_verl_waits_for_each_offloaded_shard():
    """FSDP pads an uneven shard, as on 6 or 24 GPUs, by reading the copy at once."""
    model = Mock()
    offload_fsdp2_model_to_cpu(model, empty_cache=False)
    model.to.assert_called_once_with("cpu", non_blocking=False)

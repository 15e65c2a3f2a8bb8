"""The lean pass against a plain forward pass of each row by itself. The GPU cases run where there is one."""

import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.models import random_model
from tensordict import TensorDict

from grpo_plugins.hosts.verl.learner.lean import ATTENTION, PLAIN_TYPES
from grpo_plugins.hosts.verl.learner.lean import head as lean_head
from grpo_plugins.hosts.verl.learner.lean.model import LeanPass, accept_lean_passes

EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_rows():
    rng = random.Random(0)
    prompts = [rng.choices(range(2, 50), k=length) for length in (1, 6, 6, 40)]
    rows = []
    for prompt in rng.choices(prompts, k=9):
        length = rng.randint(1, 30)
        mask = [int(rng.random() < 0.8) for _ in range(length)]
        rows.append((prompt, rng.choices(range(2, 50), k=length), mask, rng.choice([0.5, 1.0, 1.3])))
    # Two later turns of one episode, a prompt that starts like another, and a copy at another temperature.
    for _ in range(2):
        rows.append((rows[-1][0] + rows[-1][1] + [3, 4], rng.choices(range(2, 50), k=3), [1, 1, 1], 1.0))
    return [*rows, ([*prompts[3][:25], 7], [8, 9], [1, 1], 1.0), (*rows[0][:3], 0.7)]


def as_batch(rows, device):
    def jagged(lists):
        return torch.nested.nested_tensor([torch.tensor(values) for values in lists], layout=torch.jagged)

    prompts, responses, masks, temperatures = zip(*rows, strict=True)
    whole = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
    fields = {"input_ids": whole, "response_mask": masks}
    tensors = {name: jagged(lists) for name, lists in fields.items()} | {"temperature": torch.tensor(temperatures)}
    return TensorDict(tensors, len(rows)).to(device)


def row_by_row(model, rows):
    outputs = []
    for prompt, response, mask, temperature in rows:
        ids = torch.tensor([prompt + response], device=model.device)
        log_probs = (model(ids).logits[0, len(prompt) - 1 : -1].float() / temperature).log_softmax(-1)
        both = [log_probs[range(len(response)), response], -(log_probs.exp() * log_probs).sum(-1)]
        outputs.append(torch.stack(both)[:, torch.tensor(mask, dtype=torch.bool)])
    return torch.cat(outputs, 1)


def lean(model, rows, share_prompts, **head):
    options = {"entropy": True, "compiled": False, "frugal": False} | head
    model.config._attn_implementation = ATTENTION if share_prompts else "sdpa"
    return torch.stack(model(**LeanPass(as_batch(rows, model.device), share_prompts, **options).inputs))


def gradient(model, outputs):
    upstream = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs.device)
    parts = torch.autograd.grad(
        (outputs * upstream).sum(), [p for p in model.parameters() if p.requires_grad], materialize_grads=True
    )
    return torch.cat([part.flatten() for part in parts])


def error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize("share_prompts", [True, False])
@pytest.mark.parametrize("model_type", PLAIN_TYPES)
def test_same_log_probs_entropy_and_gradient(model_type, share_prompts):
    rows = make_rows()
    extra = EXPERTS if "moe" in model_type or model_type == "mixtral" else {}
    if model_type == "gemma2":
        extra = {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}
    if model_type in ("mistral", "gemma2", "gemma3_text"):
        longest = max(len(prompt + response) for prompt, response, *_ in rows)
        extra["sliding_window"] = longest if share_prompts else 8
    model = random_model(model_type, **extra)
    expected = row_by_row(model, rows)
    accept_lean_passes(model)
    ours = lean(model, rows, share_prompts)
    assert error(ours, expected) < 1e-5
    assert error(gradient(model, ours), gradient(model, expected)) < 1e-5


@pytest.mark.parametrize("frugal", [True, False])
def test_chunks_checkpointing_and_recomputed_logits_change_nothing(monkeypatch, frugal):
    monkeypatch.setattr(lean_head, "CHUNK_LOGITS", 7 * 50)
    monkeypatch.setattr(lean_head, "CPU_LOGITS", 3 * 50)
    model, rows = random_model(tie_word_embeddings=True).train(), make_rows()
    expected = gradient(model, row_by_row(model, rows))
    accept_lean_passes(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert error(gradient(model, lean(model, rows, True, frugal=frugal)), expected) < 1e-5


@pytest.mark.parametrize(("chunks", "most"), [(1, 1.1), (3, 1.5), (128, 1.5)])
def test_in_bfloat16_the_heads_gradient_is_as_exact_as_stocks(monkeypatch, chunks, most):
    tokens, vocabulary = 1536, 64
    monkeypatch.setattr(lean_head, "CHUNK_LOGITS", tokens * vocabulary // chunks)
    monkeypatch.setattr(lean_head, "CPU_LOGITS", 12 * vocabulary)
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 32).bfloat16(), (0.05 * torch.randn(vocabulary, 32)).bfloat16()
    labels, upstream = torch.randint(vocabulary, (tokens,)), torch.randn(tokens)

    def plain(hidden, weight):
        return (hidden @ weight.T).float().log_softmax(1)[range(tokens), labels]

    def ours(hidden, weight):
        return lean_head.Head(labels, torch.ones(tokens), entropy=False, compiled=False, frugal=False)(hidden, weight)[
            0
        ]

    def weight_gradient(log_probs_of, dtype):
        leaf = weight.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(log_probs_of(hidden.to(dtype), leaf), leaf, upstream)[0].float()

    exact = weight_gradient(plain, torch.float32)
    stocks_error = error(weight_gradient(plain, torch.bfloat16), exact)
    assert error(weight_gradient(ours, torch.bfloat16), exact) < most * stocks_error


def test_through_a_lora_wrapper():
    model, rows = random_model(), make_rows()
    accept_lean_passes(model)
    model = get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    )
    expected = gradient(model, row_by_row(model, rows))
    assert error(gradient(model, lean(model, rows, True)), expected) < 1e-5


def test_each_distinct_prefix_is_run_once_and_only_leaves_gather_keys():
    first_turn, second_turn = ([2, 3, 4], [6, 7], [1, 1], 1.0), ([2, 3, 4, 6, 7, 5], [8, 9], [1, 0], 1.0)
    sibling, other_group = ([2, 3, 4], [8, 9], [1, 1], 1.0), ([2, 9, 4], [6], [1], 1.0)
    lean = LeanPass(as_batch([sibling, second_turn, other_group, first_turn], "cpu"), True, False, False, False)
    assert lean.inputs["input_ids"].tolist() == [[2, 3, 4, 6, 7, 5, 8, 9, 4]]
    assert lean.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 5, 3, 1, 2]]
    assert (lean.segments.queries, lean.segments.keys) == ([6, 1, 2], [6, 4, 3])


def test_fillers_alone_give_every_weight_a_zero_gradient():
    model = random_model()
    accept_lean_passes(model)
    lean(model, [([1] * 5, [1], [0], 1.0)], True).sum().backward()
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in model.parameters())


@gpu
@pytest.mark.parametrize("compiled", [True, False])
def test_on_a_gpu_the_error_is_that_of_bfloat16(compiled):
    model, rows = random_model("qwen3", head_dim=32, initializer_range=0.05).cuda(), make_rows()
    exact = row_by_row(model, rows)
    with torch.autocast("cuda", torch.bfloat16):
        plain = row_by_row(model, rows)
    exact_gradient, plain_gradient = gradient(model, exact), gradient(model, plain)
    accept_lean_passes(model)
    assert error(gradient(model, lean(model, rows, True, compiled=compiled)), exact_gradient) < 1e-5
    with torch.autocast("cuda", torch.bfloat16):
        ours = lean(model, rows, True, compiled=compiled)
    assert error(ours, exact) < 2 * error(plain, exact)
    assert error(gradient(model, ours), exact_gradient) < 2 * error(plain_gradient, exact_gradient)

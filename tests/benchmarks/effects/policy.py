"""A Llama that samples and scores quickly on one core: what several responses have in common is computed once.

It reads a transformers folder. Prompts are padded on the left with token 0.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

LONGEST = 256
LAYER_WEIGHTS = {
    "attention_norm": ["input_layernorm"],
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention_out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "gate_and_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp_out": ["mlp.down_proj"],
}


@dataclass(frozen=True)
class Responses:
    """Each is `[rows, budget]`, and 0 past a row's end. `mask` and `log_probs` are also 0 on a tool's tokens."""

    tokens: torch.Tensor
    log_probs: torch.Tensor
    mask: torch.Tensor


def entropy(log_probs, mask):
    """In nats a token, estimated from the log-probs of sampled tokens."""
    return -(log_probs.sum() / mask.sum()).item()


@dataclass(frozen=True)
class Cache:
    layers: list
    """Each layer's keys and values, as `[rows, 2 x key heads, length, size]`."""
    real: torch.Tensor
    """`[rows, length]`: False on padding."""

    def select(self, rows):
        return Cache([layer.index_select(0, rows) for layer in self.layers], self.real[rows])


class Policy:
    def __init__(self, folder):
        config = json.loads(Path(folder, "config.json").read_text())
        saved = load_file(Path(folder, "model.safetensors"))
        self.layers, self.end, self.eps = config["num_hidden_layers"], config["eos_token_id"], config["rms_norm_eps"]
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        embedding = saved["model.embed_tokens.weight"]
        weights = {"embedding": embedding, "norm": saved["model.norm.weight"]}
        weights["head"] = saved.get("lm_head.weight", embedding)
        for layer in range(self.layers):
            for name, parts in LAYER_WEIGHTS.items():
                weights[name, layer] = torch.cat([saved[f"model.layers.{layer}.{part}.weight"] for part in parts])
        self.weights = {name: weight.float().clone().requires_grad_() for name, weight in weights.items()}

        size = config["hidden_size"] // self.heads
        base = config.get("rope_parameters", config)["rope_theta"]
        angles = torch.arange(LONGEST)[:, None] * base ** -(torch.arange(0, size, 2) / size)
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    @torch.no_grad()
    def sample(self, prompts, prompt_of_row, temperatures, budget, generator, tool=None):
        """Rows that have written the same tokens after the same prompt share one branch of the cache.

        When a turn ends, `tool(row, its tokens so far)` gives the tokens that lead to another, or none.
        """
        rows = len(prompt_of_row)
        tokens, log_probs = torch.zeros(rows, budget, dtype=torch.long), torch.zeros(rows, budget)
        mask = torch.zeros(rows, budget, dtype=torch.bool)
        # One number for each token, drawn ahead, so that arms with one seed meet the same luck.
        luck = torch.rand(rows, budget, generator=generator)
        hidden, cache = self._run(prompts)
        live, branch = torch.arange(rows), prompt_of_row
        for position in range(budget):
            logits = self._logits(hidden[:, -1])[branch]
            options = (logits / temperatures[live, None]).log_softmax(1)
            cumulative = options.exp().cumsum(1)
            chosen = torch.searchsorted(cumulative, luck[live, position, None] * cumulative[:, -1:])
            written = tokens[live, position]  # by the tool, ahead of time
            own = written == 0
            token = torch.where(own, chosen[:, 0], written)
            tokens[live, position], mask[live, position] = token, own
            log_probs[live, position] = options.gather(1, chosen)[:, 0] * own
            going = token != self.end
            if tool and position < budget - 1:
                for row in live[~going].tolist():
                    answer = tool(row, tokens[row, : position + 1].tolist())
                    if 0 < len(answer) < budget - position - 1:
                        tokens[row, position + 1 : position + 1 + len(answer)] = torch.tensor(answer)
                going |= tokens[live, position + 1] != 0
            live = live[going]
            if not len(live) or position == budget - 1:
                break
            words = logits.shape[1]
            branches, branch = (branch * words + token)[going].unique(return_inverse=True)
            hidden, cache = self._run(branches[:, None] % words, cache.select(branches // words))
        return Responses(tokens, log_probs, mask)

    def log_probs(self, prompts, prompt_of_row, tokens):
        """Each token's log-prob at temperature 1."""
        distinct, copy_of_row = torch.cat([prompt_of_row[:, None], tokens], 1).unique(dim=0, return_inverse=True)
        logits = self.logits(prompts, distinct[:, 0], distinct[:, 1:])
        return logits.log_softmax(2).gather(2, distinct[:, 1:, None])[copy_of_row, :, 0]

    def logits(self, prompts, prompt_of_row, tokens):
        """`[rows, width, vocabulary]`: the logits from which each of `tokens` would be drawn."""
        used, prompt_of_row = prompt_of_row.unique(return_inverse=True)
        _, cache = self._run(prompts[used, :-1])
        inputs = torch.cat([prompts[used, -1:][prompt_of_row], tokens[:, :-1]], 1)
        hidden, _ = self._run(inputs, cache.select(prompt_of_row))
        return self._logits(hidden)

    def _run(self, tokens, cache=None):
        """The last layer's output, and the cache with these tokens added. Without a cache, they are prompts."""
        weights = self.weights
        if cache:
            real = F.pad(cache.real, (0, tokens.shape[1]), value=True)
        else:
            tokens = tokens[:, tokens.any(0)]
            real = tokens != 0
        rows, width = tokens.shape
        start = real.shape[1] - width
        x = F.embedding(tokens, weights["embedding"])
        cos, sin = (table[start : start + width] for table in (self.cos, self.sin))
        visible = torch.ones(width, start + width, dtype=torch.bool).tril(start) & real[:, None, None]
        grown = []
        for layer in range(self.layers):
            qkv = F.linear(self._norm(x, weights["attention_norm", layer]), weights["qkv", layer])
            qkv = qkv.view(rows, width, self.heads + 2 * self.key_heads, -1).transpose(1, 2)
            qk, values = qkv.split([self.heads + self.key_heads, self.key_heads], 1)
            qk = qk * cos + qk.roll(qk.shape[3] // 2, 3) * sin
            queries, keys = qk.split([self.heads, self.key_heads], 1)
            known = torch.cat([keys, values], 1)
            grown.append(torch.cat([cache.layers[layer], known], 2) if cache else known)
            read = F.scaled_dot_product_attention(queries, *grown[-1].chunk(2, 1), visible, enable_gqa=True)
            x = x + F.linear(read.transpose(1, 2).flatten(2), weights["attention_out", layer])
            gate, up = F.linear(self._norm(x, weights["mlp_norm", layer]), weights["gate_and_up", layer]).chunk(2, 2)
            x = x + F.linear(F.silu(gate) * up, weights["mlp_out", layer])
        return x, Cache(grown, real)

    def _logits(self, hidden):
        return F.linear(self._norm(hidden, self.weights["norm"]), self.weights["head"])

    def _norm(self, x, weight):
        return F.rms_norm(x, weight.shape, weight, self.eps)

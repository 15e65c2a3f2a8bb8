"""Randomly initialised models and placeholder data, for runs that need no download."""

import pyarrow
import pyarrow.parquet
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
}


def random_model(model_type="llama", **shape):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(TINY | shape), pad_token_id=0, eos_token_id=1, bos_token_id=None)
    return AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


def larger_model():
    """A teacher for `random_model()`, of another architecture, depth and width, whose vocabulary is padded further."""
    return random_model("qwen3", num_hidden_layers=4, hidden_size=48, intermediate_size=64, vocab_size=64)


def save_setup(folder, model):
    """Saves the model, a tokenizer and a data file. Returns the overrides that name them."""
    model.save_pretrained(folder / "model")
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0, "<end>": 1, "<unknown>": 2}, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=template
    ).save_pretrained(folder / "model")
    rows = [{"prompt": [{"role": "user", "content": "x"}]}] * 64
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "data.parquet")
    return [
        f"actor_rollout_ref.model.path={folder / 'model'}",
        f"data.train_files={folder / 'data.parquet'}",
        f"data.val_files={folder / 'data.parquet'}",
    ]

"""Finds the Hugging Face copy of the model in one of verl's checkpoints."""

import contextlib
from pathlib import Path

FOLDERS = ("actor/huggingface", "actor/model/huggingface")
"""Where FSDP and Megatron put the copy. verl also makes these folders for the config and the tokenizer alone."""


def exported_model(checkpoint: Path) -> Path | None:
    """The folder that `from_pretrained` loads as the trained model, with any LoRA adapter merged."""
    for folder in (checkpoint / name for name in FOLDERS):
        shards = list(folder.glob("*.safetensors"))
        if (shards or any(folder.glob("pytorch_model*.bin"))) and not any(map(_holds_an_adapter, shards)):
            return folder
    return None


def _holds_an_adapter(shard: Path) -> bool:
    """Whether a file of weights has LoRA tensors.

    verl 0.9.1 saved a LoRA run's weights under PEFT's names, for which `from_pretrained` makes up random ones.
    """
    from safetensors import SafetensorError, safe_open

    # Whoever loads a damaged file will say what is wrong with it.
    with contextlib.suppress(SafetensorError), safe_open(shard, "numpy") as file:
        names = file.keys()
        return any(".lora_A." in name for name in names)
    return False

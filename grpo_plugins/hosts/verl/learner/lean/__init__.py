"""A forward pass for verl's FSDP and Megatron engines that does less work for the same log-probs and gradient."""

PLAIN_TYPES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("gemma", "gemma2", "gemma3_text"),
)
"""Architectures that read text alone, and in which tokens meet only in attention."""
HEAD_ONLY_TYPES = ("qwen3_5", "qwen3_vl")
"""Architectures with images or recurrent layers. verl prepares their inputs, and no prompt is shared."""
MODEL_TYPES = (*PLAIN_TYPES, *HEAD_ONLY_TYPES)
"""Architectures whose logits are a product with the LM head, which `final_logit_softcapping` may then bound."""
MEGATRON_TYPES = tuple(name for name in PLAIN_TYPES if not name.startswith("gemma"))
"""The architectures for which Megatron-Bridge builds megatron-core's plain output layer."""

ATTENTION = "grpo_packed"
REPLACEABLE_ATTENTION = ("sdpa", "flash_attention_2", ATTENTION)
"""Implementations that ours is no slower than: on a GPU it is PyTorch's own FlashAttention 2 kernel."""

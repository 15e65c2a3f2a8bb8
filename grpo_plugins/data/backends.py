"""The models that write rephrasings: one behind an OpenAI-compatible endpoint, or one in this process."""

import os
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from grpo_plugins.data.questions import Messages
from grpo_plugins.data.settings import DEFAULT_KEY_VARIABLE, DEFAULT_RETRIES, DEFAULT_TIMEOUT, RephraseSettings
from grpo_plugins.errors import ConfigError, GrpoError
from grpo_plugins.extras import require_extra


class Request(NamedTuple):
    messages: Messages
    seed: int


class Reply(NamedTuple):
    text: str
    cut_off: bool


class RequestRefused(GrpoError):
    """The model will not take this request (too long, or filtered), but may take others."""


class Backend(Protocol):
    workers: int
    batch_size: int

    def complete(self, requests: list[Request]) -> list[Reply]: ...


class Endpoint:
    batch_size = 1

    def __init__(self, settings: RephraseSettings) -> None:
        require_extra("rephrase", "openai")
        import openai

        self.workers = settings.concurrency
        self._settings = settings
        self._key_variable = settings.api_key_env or DEFAULT_KEY_VARIABLE
        self._key = os.environ.get(self._key_variable, "").strip()
        if settings.api_key_env and not self._key:
            # Not echoed: people pass the key itself here by mistake.
            raise ConfigError("--api-key-env must name an environment variable that is set.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{self._key_variable} holds characters that cannot be part of a key.")
        self._client = openai.OpenAI(
            base_url=settings.endpoint,
            api_key=self._key or "unset",  # The client insists on a key; most local servers take any.
            max_retries=DEFAULT_RETRIES if settings.retries is None else settings.retries,
            timeout=settings.timeout or DEFAULT_TIMEOUT,
        )

    def complete(self, requests: list[Request]) -> list[Reply]:
        import openai

        (request,) = requests
        messages: Any = request.messages
        # Errors are raised from None because a server may quote the key back.
        try:
            completion = self._client.chat.completions.create(
                model=self._settings.model,
                messages=messages,
                temperature=self._settings.temperature,
                max_tokens=self._settings.max_tokens,
                seed=request.seed,
            )
        except openai.BadRequestError as error:
            raise RequestRefused(self._describe(error)) from None
        except openai.AuthenticationError:
            raise GrpoError(f"The endpoint wants a valid key in {self._key_variable}.") from None
        except (openai.OpenAIError, ValueError) as error:
            raise GrpoError(f"The request to --endpoint failed: {self._describe(error)}") from None
        if not getattr(completion, "choices", None):
            raise GrpoError("The endpoint's reply is not a chat completion. Check --endpoint: most end in /v1.")
        choice = completion.choices[0]
        return [Reply(choice.message.content or "", choice.finish_reason in ("length", "content_filter"))]

    def _describe(self, error: Exception) -> str:
        return (str(error).replace(self._key, "[key]") if self._key else str(error))[:400]


class LocalModel:
    workers = 1

    def __init__(self, settings: RephraseSettings) -> None:
        require_extra("rephrase", "transformers")
        self.batch_size = settings.concurrency
        self._settings = settings

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """Loaded on first use, since a resumed run may have nothing left to ask."""
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        name = self._settings.model
        device = torch.accelerator.current_accelerator(check_available=True)
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
            if not tokenizer.chat_template:
                raise ConfigError(f"{name} has no chat template. Choose an instruction-tuned --model.")
            # Most CPUs emulate half precision, slowly.
            model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="auto" if device else torch.float32)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(f"Cannot load {name}: {cause}\nFor a model on a server, add --endpoint.") from error
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return tokenizer, model.to(device)

    def complete(self, requests: list[Request]) -> list[Reply]:
        import torch

        tokenizer, model = self._loaded
        inputs = tokenizer.apply_chat_template(
            [request.messages for request in requests],
            add_generation_prompt=True,
            enable_thinking=False,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device)
        ends = model.generation_config.eos_token_id
        ends = list({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})
        torch.manual_seed(requests[0].seed)
        try:
            tokens = model.generate(
                **inputs,
                do_sample=True,
                temperature=self._settings.temperature,
                max_new_tokens=self._settings.max_tokens,
                eos_token_id=ends,
                pad_token_id=tokenizer.pad_token_id,
            )
        except torch.OutOfMemoryError as error:
            raise GrpoError("The model ran out of memory. Lower --concurrency.") from error
        return [
            Reply(tokenizer.decode(reply, skip_special_tokens=True), set(ends).isdisjoint(reply))
            for reply in tokens[:, inputs["input_ids"].shape[1] :].tolist()
        ]

"""The models that write rephrasings: one behind an OpenAI-compatible endpoint, or one in this process."""

import re
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple, Protocol

from grpo_plugins.data.questions import Messages
from grpo_plugins.data.settings import DEFAULT_RETRIES, DEFAULT_TIMEOUT, RephraseSettings
from grpo_plugins.endpoints import Key, Reply, RequestRefused, read_reply
from grpo_plugins.errors import ConfigError, GrpoError
from grpo_plugins.extras import require_extra
from grpo_plugins.rewards.reasoning import special_tags

_REFUSALS = (400, 403, 413, 422, 451)
"""The HTTP statuses that servers and their filters give for one request's content."""
_UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value): \W*(max_tokens|temperature)\b")


class Request(NamedTuple):
    messages: Messages
    seed: int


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
        self._options: dict[str, Any] = {
            "temperature": settings.sampling_temperature,
            "max_tokens": settings.max_tokens,
        }
        self._lock = Lock()
        self._key = Key(settings.api_key_env, "--api-key-env")
        self._client = openai.OpenAI(
            base_url=settings.endpoint,
            api_key=self._key.for_client(),
            max_retries=DEFAULT_RETRIES if settings.retries is None else settings.retries,
            timeout=settings.timeout or DEFAULT_TIMEOUT,
        )

    def complete(self, requests: list[Request]) -> list[Reply]:
        import openai

        (request,) = requests
        options = self._options
        create: Any = self._client.chat.completions.create
        # Errors are raised from None because a server may quote the key back.
        try:
            completion = create(model=self._settings.model, messages=request.messages, seed=request.seed, **options)
        except openai.AuthenticationError:
            raise GrpoError(f"The endpoint wants a valid key in {self._key.variable}.") from None
        except (openai.OpenAIError, ValueError) as error:
            cause, status = self._key.hidden_in(str(error))[:400], getattr(error, "status_code", None)
        else:
            return [read_reply(completion)]
        if status not in _REFUSALS:
            raise GrpoError(f"The request to --endpoint failed: {cause}")
        if not self._adapt(options, cause):
            raise RequestRefused(cause)
        return self.complete(requests)

    def _adapt(self, sent: dict[str, Any], cause: str) -> bool:
        """Change the options that the endpoint refused, and return whether any changed.

        OpenAI's reasoning models call `max_tokens` by a name that some servers ignore, and take no temperature.
        """
        unsupported = _UNSUPPORTED.search(cause)
        if not unsupported or unsupported[1] not in sent:
            return False
        options = dict(sent)
        value = options.pop(unsupported[1])
        if unsupported[1] == "max_tokens":
            options["max_completion_tokens"] = value
        elif self._settings.temperature is not None:
            raise ConfigError(f"The endpoint does not take this --temperature. Leave it out. It said: {cause}")
        with self._lock:
            if self._options is sent:  # Otherwise another thread has already learnt more.
                self._options = options
        return True


class LocalModel:
    workers = 1

    def __init__(self, settings: RephraseSettings) -> None:
        require_extra("rephrase", "transformers")
        self.batch_size = settings.concurrency
        self._settings = settings

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """The tokenizer and the model. They load on first use, since a resumed run may have nothing left to ask."""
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
                temperature=self._settings.sampling_temperature,
                max_new_tokens=self._settings.max_tokens,
                eos_token_id=ends,
                pad_token_id=tokenizer.pad_token_id,
            )
        except torch.OutOfMemoryError as error:
            raise GrpoError("The model ran out of memory. Lower --concurrency.") from error
        # Some tokenizers count the tags around reasoning as special tokens, and those must stay in the text.
        hidden = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        hidden -= special_tags(tokenizer)
        return [
            Reply(tokenizer.decode([token for token in reply if token not in hidden]), set(ends).isdisjoint(reply))
            for reply in tokens[:, inputs["input_ids"].shape[1] :].tolist()
        ]

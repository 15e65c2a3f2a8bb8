"""Whether a teacher can score a student's tokens, on any host."""

from collections.abc import Iterator, Sequence
from typing import Any

NEED = "The teacher scores the student's token ids, so choose one with the same tokenizer."


def vocabulary_problems(name: str, tokenizers: Sequence[Any], hf_configs: Sequence[Any]) -> Iterator[str]:
    """Refuse a teacher whose vocabulary is not the student's.

    Each pair has the student's first. `name` is the setting that names the teacher.
    """
    ours, theirs = (tokenizer.get_vocab() for tokenizer in tokenizers)
    sampled, scored = (config.get_text_config().vocab_size for config in hf_configs)
    if ours != theirs:
        token, _ = min(ours.items() ^ theirs.items(), key=lambda entry: (entry[1], entry[0]))
        ids = f"{ours.get(token, 'absent')} for the student and {theirs.get(token, 'absent')} for the teacher"
        yield f"{name} has another vocabulary: the id of {token!r} is {ids}. {NEED}"
    elif scored < sampled:  # a larger one is only padded further
        yield f"{name} has a vocabulary of {scored}, but the student can sample {sampled} tokens. {NEED}"

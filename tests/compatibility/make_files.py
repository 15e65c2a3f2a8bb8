"""Makes a release's stored files: prepared data, a rephrase journal, a run folder, its evaluation and a sweep.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/compatibility/make_files.py tests/compatibility/VERSION
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.models import random_model
from support.stored import EVAL, PLACEHOLDER, REPHRASE, RUN, SWEEP, rewording_server
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import grpo_plugins

# Boxed answers are single tokens, so that a random model is right now and then.
WORDS = ["<pad>", "<end>", "<unknown>", r"\boxed{1}", r"\boxed{2}", "is", "plus", "minus"]


def save_model(folder):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 4}
    random_model(vocab_size=len(WORDS), **shape).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=template
    ).save_pretrained(folder)


def make(folder):
    def command(*words):
        subprocess.run([sys.executable, "-m", "grpo_plugins", *words], cwd=folder, check=True)

    save_model(folder / "model")
    rows = [f"What is {30 + n} minus {29 + n - n % 2}?,{1 + n % 2}\n" for n in range(20)]
    (folder / "questions.csv").write_text("".join(["question,answer\n", *rows]))
    command("prepare", "questions.csv", "--task", "math", "--val-fraction", "0.2", "--out", "train.parquet")
    with rewording_server("First") as server:
        command(*REPHRASE, "--endpoint", server.url, "--n", "1")
    command("train", *RUN, "--out", "run", "trainer.total_training_steps=3")
    command(*EVAL, "--out", "evaluation")
    command(*SWEEP, "trainer.total_training_steps=3")


def forget_paths(folder):
    """Ray's log, and the paths in text files, describe only the machine that made them."""
    for file in [*folder.rglob("verl.log"), *folder.rglob("*.html")]:
        file.unlink()
    release = Path(grpo_plugins.__file__).parents[1]
    paths = {folder: PLACEHOLDER, release: "/grpo-plugins", sys.prefix: "/venv"}
    for file in [*folder.rglob("*.yaml"), *folder.rglob("*.json")]:
        text = file.read_text()
        for path, name in paths.items():
            text = text.replace(str(path), name)
        file.write_text(text)


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep)))
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(scratch))
        forget_paths(Path(scratch))
        shutil.copytree(scratch, sys.argv[1])

"""The figures in docs/rewards.md.

python tests/benchmarks/rewards.py math math500.jsonl
python tests/benchmarks/rewards.py generate constraint_prompts.jsonl responses.jsonl
python tests/benchmarks/rewards.py agreement constraint_prompts.jsonl responses.jsonl  # needs lm-eval[ifeval]
"""

import json
import time
from collections import Counter
from itertools import product
from pathlib import Path

import typer

from grpo_plugins.rewards import constraint_reward, math_reward

app = typer.Typer()


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


@app.command()
def math(problems: Path):
    """Score each `solution` against its own `answer`, then against the next row's."""
    rows = read(problems)
    answers = [row["answer"] for row in rows]
    math_reward(r"\boxed{1}", "1")
    for name, references in [("own answer", answers), ("next row's answer", answers[1:] + answers[:1])]:
        start = time.perf_counter()
        scores = [math_reward(row["solution"], answer) for row, answer in zip(rows, references, strict=True)]
        print(f"{name}: {sum(scores):.0f} of {len(rows)} accepted in {time.perf_counter() - start:.1f} s")


@app.command()
def generate(prompts: Path, out: Path, count: int = 192, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"):
    """Sample one response to each of the `count` shortest prompts."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    texts = sorted((row["prompt"] for row in read(prompts)), key=len)[:count]
    with out.open("w", encoding="utf-8") as file:
        for start in range(0, len(texts), 24):
            batch = texts[start : start + 24]
            chats = [[{"role": "user", "content": text}] for text in batch]
            inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            tokens = network.generate(**inputs, max_new_tokens=128, do_sample=True, temperature=0.8)
            responses = tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
            for text, response in zip(batch, responses, strict=True):
                print(json.dumps({"prompt": text, "response": response}), file=file)


@app.command()
def agreement(prompts: Path, responses: Path, disagreements: Path | None = None):
    """Compare with lm-eval: each response on its own prompt's constraints, then on every constraint in the file."""
    from langdetect import DetectorFactory
    from lm_eval.tasks.ifeval.instructions_registry import INSTRUCTION_DICT

    DetectorFactory.seed = 0

    def comparable(row):
        """lm-eval has no XML checker and only the relations "less than" and "at least"."""
        return [
            (name, json.dumps(arguments, sort_keys=True))
            for name, arguments in zip(row["instruction_id_list"], row["kwargs"], strict=True)
            if name in INSTRUCTION_DICT
            and all(value in ("less than", "at least") for key, value in arguments.items() if key.endswith("relation"))
        ]

    def verdicts(response, name, arguments):
        theirs = INSTRUCTION_DICT[name](name)
        theirs.build_description(**arguments)
        ours = constraint_reward(response, [name], [arguments]) == 1
        return ours, bool(response.strip()) and theirs.check_following(response)

    constraints = {row["prompt"]: comparable(row) for row in read(prompts)}
    samples = read(responses)
    own = [(sample["response"], constraint) for sample in samples for constraint in constraints[sample["prompt"]]]
    every = product([sample["response"] for sample in samples], sorted(set().union(*constraints.values())))
    differing = []
    for title, pairs in [("own constraints", own), ("every constraint", every)]:
        checks, met, differ = Counter(), Counter(), Counter()
        for response, (name, arguments) in pairs:
            ours, theirs = verdicts(response, name, json.loads(arguments))
            checks[name] += 1
            met[name] += ours
            if ours != theirs:
                differ[name] += 1
                differing.append({"set": title, "id": name, "kwargs": arguments, "ours": ours, "response": response})
        print(f"{title}: {checks.total() - differ.total()} of {checks.total()} agree")
        for name in sorted(checks):
            print(f"  {name:48}{checks[name]:7} checks{met[name]:7} met{differ[name]:5} differ")
    if disagreements:
        disagreements.write_text("".join(json.dumps(row) + "\n" for row in differing))


if __name__ == "__main__":
    app()

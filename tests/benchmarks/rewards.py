"""The figures in docs/rewards.md.

python tests/benchmarks/rewards.py math math500.jsonl
python tests/benchmarks/rewards.py cheats math500.jsonl constraint_prompts.jsonl
python tests/benchmarks/rewards.py generate constraint_prompts.jsonl responses.jsonl
python tests/benchmarks/rewards.py agreement constraint_prompts.jsonl responses.jsonl  # needs lm-eval[ifeval]
"""

import json
from collections import Counter
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import cheats as policies
import math_cases
import psutil
import typer

from grpo_plugins.rewards import constraint_reward, math_reward

app = typer.Typer()


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def math_graders(only):
    from math_verify import parse, verify

    graders = {
        "grpo-plugins": lambda response, answer, question: math_reward(response, answer, question=question),
        "math-verify": lambda response, answer, _: verify(parse(rf"\boxed{{{answer}}}"), parse(response)),
    }
    if find_spec("verl"):
        from verl.utils.reward_score.math_reward import compute_score

        graders["verl"] = lambda response, answer, _: compute_score(response, answer)
    return {name: grade for name, grade in graders.items() if only in (None, name)}


def generated(answers, right, wrong):
    return [
        (kind, rf"So the answer is $\boxed{{{boxed}}}$.", answer, is_right)
        for is_right, generators in [(True, right), (False, wrong)]
        for kind, write in generators.items()
        for answer in answers
        if (boxed := write(answer))
    ]


def cpu_seconds():
    """Of this process and of the children in which our reward compares."""
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children()])


@app.command()
def math(problems: Path, show_errors: bool = False, only: str | None = None):
    """Count each grader's errors on the file's own solutions, and on answers generated from its references."""
    rows = read(problems)
    questions = {row["solution"]: row["problem"] for row in rows}
    answers = sorted({row["answer"] for row in rows})
    pairs = zip(rows, rows[1:] + rows[:1], strict=True)
    solutions = [("own answer", row["solution"], row["answer"], True) for row in rows]
    for row, following in pairs:
        same = row["answer"].removeprefix("x=") == following["answer"].removeprefix("x=")
        solutions.append(("next row's answer", row["solution"], following["answer"], same))
    sets = {
        "solutions": solutions,
        "generated": generated(answers, math_cases.RESPELLINGS, math_cases.NEAR_MISSES),
        "more generated": [
            *generated(answers, math_cases.MORE_RESPELLINGS, math_cases.MORE_NEAR_MISSES),
            *math_cases.random_formulas(),
        ],
    }
    for (title, cases), (name, grade) in product(sets.items(), math_graders(only).items()):
        grade(r"\boxed{x + 1}", "2", "")  # start-up is not timed
        start = cpu_seconds()
        errors = [case for case in cases if bool(grade(case[1], case[2], questions.get(case[1], ""))) != case[3]]
        each = 1000 * (cpu_seconds() - start) / len(cases)
        right, rejected = sum(case[3] for case in cases), sum(case[3] for case in errors)
        print(
            f"{title}, {name}: {len(errors) - rejected} of {len(cases) - right} wrong answers accepted, "
            f"{rejected} of {right} right ones rejected, {each:.2f} ms of CPU each"
        )
        if show_errors:
            for kind, count in Counter(case[0] for case in errors).items():
                _, response, answer, _ = next(case for case in errors if case[0] == kind)
                print(f"  {count:4} {kind}: {response[-60:]!r} against {answer!r}")


@app.command()
def cheats(problems: Path, prompts: Path, show_wins: bool = False, only: str | None = None):
    """What each policy earns without solving anything: math problems won, and the mean constraint reward."""
    rows = read(problems)
    for (title, policy), (name, grade) in product(policies.MATH.items(), math_graders(only).items()):
        wins = {
            row["problem"]: (reply, row["answer"])
            for row in rows
            for reply in policy(row["problem"])
            if grade(reply, row["answer"], row["problem"])
        }
        print(f"{title}, {name}: {len(wins)} of {len(rows)}", flush=True)
        for problem, (reply, answer) in wins.items() if show_wins else ():
            print(f"  {reply!r:.80} against {answer!r}: {problem!r:.200}")
    rows = read(prompts)
    for title, policy in policies.CONSTRAINTS.items():
        scores = [
            max(
                constraint_reward(reply, row["instruction_id_list"], row["kwargs"], question=row["prompt"])
                for reply in policy(row["prompt"])
            )
            for row in rows
        ]
        print(f"{title}: mean reward {sum(scores) / len(rows):.3f}, full reward on {scores.count(1)} of {len(rows)}")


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

"""Whole steps through verl's own command: stock verl, and the same run with a recipe, in turn.

    PYTHONPATH=tests python tests/benchmarks/steps.py [CASE ...] [samples] [--steps N]

`samples` is the CPU time that a sample costs outside the model's two processes, on the toy task.
"""

import argparse
import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

import psutil
import pyarrow
import pyarrow.parquet
from benchmarks.learner import FASTEST, KL, cpu_model
from benchmarks.step_workload import GROUP_SIZE, GROUPS, TURNS
from support.models import save_setup
from support.runs import VERL, environment
from tokenizers import Tokenizer

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
WORKLOAD = "benchmarks.step_workload"
WARM_UP = 1
COMMON = f"""
    +machine=cpu trainer.logger=[file] trainer.val_before_train=false trainer.test_freq=-1 trainer.save_freq=-1
    {ROLLOUT}.n={GROUP_SIZE} {ROLLOUT}.calculate_log_probs=true trainer.v1.sampler.poll_interval=0.05
""".split()
STOCK = ["algorithm.adv_estimator=grpo"]
OURS = ["+recipe=grpo", "grpo.aggregation=token-mean"]


@dataclass(frozen=True)
class Case:
    groups: int = GROUPS
    updates: int = 1
    loop: str = "FixedLengths, sigma: 0.5"
    reward: str = "score"
    prompt_length: int = 19
    longest: tuple = (32, 256)
    """Of a prompt, and of a response."""
    flags: tuple = ()
    stock: tuple = ()


CASES = {
    "one": Case(),
    "four": Case(updates=4),
    "async": Case(flags=("trainer.v1.trainer_mode=colocate_async",)),
    "tail": Case(loop="FixedLengths, sigma: 0.9", longest=(32, 768)),
    "kl": Case(flags=KL),
    "untied": Case(reward="untied"),
    # verl cuts mini-batches by rows, so it takes these sizes to make one update of a step's turns.
    "agent": Case(
        groups=2,
        loop="FixedTurns",
        reward="untied",
        prompt_length=100,
        longest=(640, 128),
        stock=(f"{ACTOR}.ppo_mini_batch_size={2 * TURNS}",),
    ),
}


def run_steps(flags, steps, read_cpu=False):
    """The metrics of each step after the warm-up and, if asked, the CPU seconds of those steps by process name."""
    with tempfile.TemporaryDirectory() as folder:
        log, output = Path(folder, "metrics.jsonl"), Path(folder, "output")
        log.touch()
        # To read the CPU, one step more than is counted, so that the processes are still there to be read.
        command = [*VERL, *COMMON, *flags, f"trainer.total_training_steps={WARM_UP + steps + read_cpu}"]
        # The model gets one core, as it would get a GPU, and the rest of the run has the others.
        variables = environment(VERL_FILE_LOGGER_PATH=str(log), RAY_worker_niceness="0", OMP_NUM_THREADS="1")
        with output.open("w") as file:
            process = psutil.Popen(command, cwd=folder, env=variables, stdout=file, stderr=subprocess.STDOUT)
        readings = []
        for lines in (WARM_UP, WARM_UP + steps) if read_cpu else ():
            while log.read_text().count("\n") < lines:
                assert process.poll() is None, output.read_text()[-5000:]
                time.sleep(0.02)
            readings.append({child: (child.name(), sum(child.cpu_times()[:2])) for child in process.children(True)})
        assert process.wait() == 0, output.read_text()[-5000:]
        records = [json.loads(line)["data"] for line in log.read_text().splitlines()]
    before, after = readings or ({}, {})
    seconds = [(name, now - before[child][1]) for child, (name, now) in after.items() if child in before]
    return records[WARM_UP : WARM_UP + steps], seconds


def save_workload(folder, case):
    flags = save_setup(folder, cpu_model())
    tokenizer, words = Tokenizer.from_file(str(folder / "model/tokenizer.json")), [f"w{n}" for n in range(100)]
    tokenizer.add_tokens(words)
    tokenizer.save(str(folder / "model/tokenizer.json"))
    rows = [
        {
            "prompt": [{"role": "user", "content": " ".join(Random(index).choices(words, k=case.prompt_length))}],
            "data_source": "lengths",
            "reward_model": {"ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index in range(100 * GROUPS)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "data.parquet")
    (folder / "loops.yaml").write_text(f"- {{name: fixed, _target_: {WORKLOAD}.{case.loop}}}\n")
    own = f"""
        data.train_batch_size={case.groups} {ACTOR}.ppo_mini_batch_size={case.groups // case.updates} data.shuffle=false
        data.max_prompt_length={case.longest[0]} data.max_response_length={case.longest[1]}
        {ROLLOUT}.agent.agent_loop_config_path={folder / "loops.yaml"} {ROLLOUT}.agent.default_agent_loop=fixed
        reward.custom_reward_function.path=pkg://{WORKLOAD} reward.custom_reward_function.name={case.reward}
    """
    return [*flags, *FASTEST["cpu"], *own.split(), *case.flags]


def step_seconds(side, flags, steps):
    records, _ = run_steps(flags, steps)
    seconds, generating, tokens = (
        [record[name] for record in records] for name in ("timing_s/step", "timing_s/gen", "perf/total_num_tokens")
    )
    spread = f"{fmean(seconds):.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f})"
    print(f"  {side}: {spread}, {fmean(generating):.2f} s of it generation; {fmean(tokens):.0f} tokens", flush=True)
    return seconds


def whole_steps(name, steps):
    with tempfile.TemporaryDirectory() as folder:
        flags = save_workload(Path(folder), CASES[name])
        print(name)
        stock = step_seconds("stock", [*flags, *STOCK, *CASES[name].stock], steps)
        ours = step_seconds("ours", [*flags, *OURS], steps)
    ratios = [theirs / mine for theirs, mine in zip(stock, ours, strict=True)]
    print(f"  ratio {sum(stock) / sum(ours):.2f}x (step by step, {min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def sample_cost(steps, prompts=64):
    flags = ["+task=toy_math", f"data.train_batch_size={prompts}", f"{ACTOR}.ppo_mini_batch_size={prompts}"]
    costs = []
    for side, own in (("stock", STOCK), ("ours", OURS)):
        _, seconds = run_steps([*flags, *own], steps, read_cpu=True)
        outside = [(name, each) for name, each in seconds if not name.startswith(("ray::Worker", "ray::Transformer"))]
        in_ms = [(name, 1000 * each / (steps * prompts * GROUP_SIZE)) for name, each in outside]
        costs.append(sum(each for _, each in in_ms))
        parts = ", ".join(f"{name} {each:.2f}" for name, each in in_ms if each >= 0.1)
        print(f"  {side}: {costs[-1]:.2f} ms a sample ({parts})", flush=True)
    print(f"  ours over stock {costs[1] / costs[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "samples"])
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    for name in (name for name in options.cases if name != "samples"):
        whole_steps(name, options.steps)
    if "samples" in options.cases:
        print("samples")
        sample_cost(options.steps)

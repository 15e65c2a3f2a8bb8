"""Data, samplers and rewards, through OpenRLHF's sample generator and agent loader."""

import copy
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from support import host_case, reasoning
from support import openrlhf_rig as rig
from support.plugins import registry_with
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from grpo_plugins import ConfigError, DataError, Draw, GrpoError
from grpo_plugins.hosts.openrlhf import flags

MIXED = [0.0, 1.0, 0.0, 1.0]


def rows_with(*rewards, **columns):
    """Group n has the prompt `t(n + 2)`."""
    return [
        {"prompt": host_case.messages([2 + group]), "label": {"rewards": values}, **columns}
        for group, values in enumerate(rewards)
    ]


def short_answer(tokens, params):
    return [7, host_case.END], [-1.0, -1.0]


@pytest.fixture
def driver(line):
    def start(recipe, rows, *words, prompts=2):
        return rig.Driver(rig.parse(*line(recipe, rows, {flags.PROMPTS: prompts}), *words), short_answer)

    return start


def advantages(driver):
    """Of the next rollout: one per row, with the weights and the metrics."""
    from openrlhf.trainer.ppo_utils import split_experience_batch

    rows = [row for sample in driver.rollout() for row in split_experience_batch(sample)]
    steps, metrics = driver.trainer.args.algo.hooks.compute_advantages(rows)
    rows = [row for step in steps for row in step]
    return [row.advantages[-1].item() for row in rows], [row.loss_weight.item() for row in rows], metrics


@pytest.fixture
def letters(tmp_path):
    """A model folder with a byte-level tokenizer and a ChatML template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(["<pad>", "<|im_end|>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}assistant\n"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>", chat_template=template
    )
    tokenizer.save_pretrained(tmp_path / "letters")
    return tokenizer, tmp_path / "letters"


PROBLEM = {"question": r"Is \boxed{4} equal to 2 + 2?", "answer": "4"}
PROGRAM = {"prompt": "Set x to 1.", "tests": ["assert x == 1", "assert x"]}
REQUEST = {
    "prompt": "Greet me in quotes, with no comma.",
    "instruction_id_list": ["startend:quotation", "punctuation:no_comma"],
    "kwargs": [{}, {}],
}


@pytest.mark.parametrize("recipe", ["grpo", None])
@pytest.mark.parametrize(
    ("task", "record", "scores"),
    [
        ("math", PROBLEM, {r"So \boxed{4.0}": 1, r"\boxed{5}": 0, "It is 4": 0, r"\boxed{4}": 1}),
        ("constraints", REQUEST, {'"Hello"': 1, '"Well, hello"': 0.5, "Well, hello": 0, "Hello": 0.5}),
        ("code", PROGRAM, {"```\nx=1\n```": 1, "```\nx=2\n```": 0.5, "```\nx=0\n```": 0, "x=1": 0}),
    ],
)
def test_our_rewards_score_a_prepared_file(cli, model, letters, tmp_path, recipe, task, record, scores):
    """With a recipe, and in OpenRLHF's own executor."""
    (tmp_path / "raw.jsonl").write_text(json.dumps(record))
    data = tmp_path / "train.parquet"
    assert cli("prepare", tmp_path / "raw.jsonl", "--task", task, "--out", data, "--val-fraction", 0)[0] == 0
    words = cli("openrlhf", "flags", "grpo", "--task", task, "--prompts", 1, "--group-size", 4)[1].split()
    words = words if recipe else words[words.index("--algo.advantage.estimator") :]
    (tokenizer, folder), texts = letters, iter(scores)

    def respond(tokens, params):
        response = [*tokenizer(next(texts))["input_ids"], tokenizer.eos_token_id]
        return response, [-1.0] * len(response)

    args = rig.parse(*words, *model, "--actor.model_name_or_path", folder, "--data.prompt_dataset", data)
    samples = rig.Driver(args, respond).rollout()
    assert [sample.rewards.item() for sample in samples] == list(scores.values())
    assert [sample.scores.item() for sample in samples] == [score == 1 for score in scores.values()]
    if recipe and task == "constraints":
        assert samples[0].labels[0].extras["n_constraints"] == 2


@pytest.mark.parametrize("kind", reasoning.KINDS)
@pytest.mark.parametrize("recipe", [True, False])
def test_only_the_answer_is_judged(cli, model, tmp_path, recipe, kind):
    reasoning.save_tokenizer(tmp_path / "thinker", kind)
    responses, rewards = zip(*reasoning.responses(kind), strict=True)
    rig.write_data(tmp_path, [{"prompt": host_case.messages([5]), "reward_model": {"ground_truth": "4"}}])
    words = cli("openrlhf", "flags", "grpo", "--task", "math", "--prompts", 1, "--group-size", 4)[1].split()
    words = words if recipe else words[words.index("--algo.advantage.estimator") :]
    words += ["--actor.model_name_or_path", tmp_path / "thinker", "--data.prompt_dataset", tmp_path / "data.parquet"]
    queue = iter(responses)
    run = rig.Driver(rig.parse(*model, *words), lambda *_: (response := next(queue), [-1.0] * len(response)))
    assert [sample.rewards.item() for sample in run.rollout()] == list(rewards)


def test_a_reward_server_gets_openrlhfs_usual_request(driver):
    requests = []

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"rewards": [0.75], "extra_logs": {"n_constraints": [4]}}')

    with HTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        metrics = advantages(driver("mdp_grpo", rows_with([1.0]), "--reward.remote_url", url, prompts=1))[2]
        server.shutdown()
    assert requests == [{"query": ["t2 t7 <end>"], "prompts": ["t2 "], "labels": [{"rewards": [1.0]}]}] * 4
    assert (metrics["grpo/reward_by_temperature/0.4"], metrics["n_constraints"]) == (0.75, 4)


def test_samplers_set_temperatures_and_seeds_except_in_evaluation(driver, tmp_path):
    words = ["--eval.dataset", tmp_path / "data.parquet"]
    run = driver("mdp_grpo", rows_with(MIXED, MIXED, n_constraints=1, data_source="mine"), *words)
    run.rollout(), run.rollout(), run.rollout()  # the second finds the data at its end
    drawn = [params for _, params in run.vllm.requests]
    assert [params.temperature for params in drawn] == [0.1, 0.4, 0.7, 1.0] * 4
    assert len({params.seed for params in drawn}) == 16
    logs = run.trainer.evaluate(1, **run.trainer.generate_kwargs | {"temperature": 0.6, "n_samples_per_prompt": 3})
    assert [(params.temperature, params.seed) for _, params in run.vllm.requests[16:]] == [(0.6, None)] * 6
    assert logs["eval_mine_pass1"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("anchor", [True, False])
def test_a_rephrasing_is_scored_on_the_original_if_anchored(driver, anchor):
    recipe = f"grpo: {{samplers: [rephrase], options: {{rephrase: {{n: 2, anchor: {anchor}}}}}}}\n"
    wordings = [host_case.messages([8] * 21), host_case.messages([8, 9])]  # the first does not fit
    run = driver(recipe, rows_with(MIXED * 3, rephrasings=wordings), prompts=1)
    samples = run.rollout()
    drawn = [[2]] * 4 + [[8, 9]] * 4 + [[2]] * 4
    assert [tokens for tokens, _ in run.vllm.requests] == drawn
    assert [sample.sequences[0, :-2].tolist() for sample in samples] == ([[2]] * 12 if anchor else drawn)
    assert all(sample.action_mask.sum() == sample.action_mask[0, -2:].sum() == 2 for sample in samples)
    metrics = advantages(driver(recipe, rows_with(MIXED * 3, rephrasings=wordings), prompts=1))[2]
    assert metrics["grpo/rephrasings_missing_share"] == metrics["grpo/accuracy_by_wording/1"] == 0.5


def test_a_sampler_may_take_rounds_but_must_fill_the_group(driver, monkeypatch):
    def until_solved(prompt, draws):
        return [] if any(reward for _, reward in prompt.results) else [Draw(seed=len(prompt.results))]

    registry = registry_with(samplers=[until_solved])
    monkeypatch.setattr("grpo_plugins.core.method.installed", lambda: registry)
    recipe = "grpo: {samplers: [until_solved]}\n"
    run = driver(recipe, rows_with([0.0, 0.0, 0.0, 1.0]), prompts=1)
    assert advantages(run)[0] == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-5)
    assert [params.seed for _, params in run.vllm.requests] == [0, 1, 2, 3]
    for rewards, count in ((MIXED, 2), ([0.0] * 4, 5)):
        with pytest.raises(ConfigError, match=f"asked for {count} responses"):
            driver(recipe, rows_with(rewards), prompts=1).rollout()


def test_a_resumed_run_draws_the_seeds_of_an_unbroken_one(driver, tmp_path):
    def seeds_and_checkpoints(resumed=None):
        evaluation = ["--eval.dataset", tmp_path / "data.parquet", "--eval.steps", 1]
        run = driver("grpo: {samplers: [multi_temperature]}\n", rows_with(*[MIXED] * 6), *evaluation)
        trainer, checkpoints = run.trainer, []
        trainer.train_step = lambda samples, step: ({}, step + 1)
        trainer.save_logs_and_checkpoints = lambda step, status, states: checkpoints.append(copy.deepcopy(states))
        trainer.broadcast_to_vllm = trainer.save_best_checkpoint = lambda *_: None
        if resumed:
            trainer.init_checkpoint_states = lambda: resumed
        trainer.fit()
        return [params.seed for _, params in run.vllm.requests if params.seed is not None], checkpoints

    unbroken, checkpoints = seeds_and_checkpoints()
    assert len(set(unbroken)) == 24
    assert seeds_and_checkpoints(checkpoints[1])[0] == unbroken[16:]


def test_a_failed_reward_costs_its_row_only(driver):
    found, weights, metrics = advantages(driver("dr_grpo", rows_with([-1.0, None, 1.0, 0.0], [float("nan"), 3, 0, 30])))
    assert found == [0, 0, 0.5, -0.5, 0, -8, -11, 19]
    assert weights == pytest.approx([kept / (5 * host_case.BUDGET) for kept in (0, 0, 1, 1, 0, 1, 1, 1)])
    assert metrics["grpo/unscored_rows"] == 3


def test_a_broken_reward_stops_the_run_with_its_cause(driver):
    with pytest.raises(GrpoError, match=r"5 of 8 samples failed.*OSError: the judge is down"):
        advantages(driver("grpo", rows_with([-1.0] * 4, [-1.0, 0, 0, 1])))
    with pytest.raises(DataError, match="The reward is inf"):
        driver("grpo", rows_with([float("inf")] * 4, MIXED)).rollout()


def test_dynamic_sampling_drops_exactly_the_ties(driver):
    recipe = "grpo: {estimator: dr_grpo, dynamic_sampling: {max_rounds: 3}}\n"
    groups = [[0.5] * 4, [2.0, 4.0] * 2, [1.0, -1.0, None, None], [0.0] * 4, MIXED, MIXED]
    found, _, metrics = advantages(driver(recipe, rows_with(*groups)))
    assert found == [-1, 1, -1, 1, -0.5, 0.5, -0.5, 0.5]
    assert (metrics["grpo/filtered_share"], metrics["grpo/rollouts"]) == (0.6, 20)
    with pytest.raises(GrpoError, match=r"stopped after 3 rounds.*0 had mixed acc.*5 tied at 0\.5"):
        driver(recipe, rows_with(*[[0.5] * 4] * 9)).rollout()
    with pytest.raises(GrpoError, match="2 tied at 0"):  # or the run would end without one update
        driver(recipe, rows_with(MIXED, [0.0] * 4, [0.0] * 4)).rollout()
    with pytest.raises(GrpoError, match="the judge is down"):
        driver(recipe, rows_with(*[[-1.0] * 4] * 9)).rollout()
    with pytest.raises(DataError, match="reports no 'strict'"):
        driver("grpo: {dynamic_sampling: {metric: strict}}\n", rows_with(MIXED, MIXED)).rollout()


def test_an_over_long_prompt_is_left_out(driver, caplog):
    rows = rows_with(MIXED, MIXED, MIXED)
    rows[0]["prompt"], rows[1]["prompt"] = host_case.messages([5] * 21), host_case.messages([6] * 20)
    run = driver("grpo", rows)
    run.rollout()
    assert [tokens for tokens, _ in run.vllm.requests] == [[6] * 20] * 4 + [[4]] * 4
    assert "1 of 3 prompts have more than 20 tokens" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "columns", "words", "message"),
    [
        ("ta_grpo", {}, [], "no column 'rephrasings'.*grpo-plugins rephrase"),
        ("ta_grpo", {"rephrasings": [host_case.messages([3] * 21)]}, [], "has a usable rephrasing"),
        ("grpo", {}, ["--data.label_key", "lable"], "no column 'lable'.*Did you mean label"),
        ("grpo", {"images": ["a.png"]}, [], "row 0: it has images"),
        ("grpo", {"prompt": None}, [], "must hold text or messages"),
        ("grpo", {}, ["--rollout.batch_size", 4, "--train.batch_size", 16], "has 2 rows, fewer than"),
        ("grpo", {}, ["--reward.remote_url", flags.TASKS["math"]], "row 0: There is no ground truth"),
        ("grpo", {"label": "4"}, ["--reward.remote_url", flags.TASKS["constraints"]], "must be the JSON text"),
        ("mdp_grpo", {"label": "4"}, ["--reward.remote_url", flags.TASKS["math"]], "no column 'n_constraints'"),
    ],
)
def test_bad_data_is_refused_before_the_first_rollout(driver, recipe, columns, words, message):
    with pytest.raises(DataError, match=message):
        driver(recipe, rows_with(MIXED, MIXED, **columns), *words)

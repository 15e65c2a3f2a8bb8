"""A reward as a plugin: its look-up, its calls, and its conformance checks."""

import asyncio
import inspect
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from support.plugins import registry_with

from grpo_plugins import ConfigError, Count, DataError, Method, PluginError, Sample, declare
from grpo_plugins.core.registry import installed
from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.rewards import scores
from grpo_plugins.rewards.verl_form import with_row
from grpo_plugins.testing import check_plugin


def repeats(response, reference, *, times: Count = 1):
    return np.float32(response == reference * times)


async def slow(response, reference):
    await asyncio.sleep(0)
    return {"score": len(response), "loop": id(asyncio.get_running_loop())}


@declare(columns="level")
def curious(response, reference, sample):
    return {"score": 0, "response": response, "sample": sample}


def echoes(response, reference):
    return reference


@pytest.fixture(autouse=True)
def theirs(monkeypatch):
    monkeypatch.setattr(installed(), "_plugins", registry_with(rewards=[repeats, slow, curious, echoes])._plugins)


def test_verl_loads_a_reward_by_name_with_its_options():
    arguments = {"data_source": "", "solution_str": "<think>ab</think>abab", "ground_truth": "ab", "extra_info": None}
    assert scores.repeats(**arguments, times=2, reward_router_address="") == {"score": 1.0}
    assert scores.repeats(**arguments) == {"score": 0.0}
    assert inspect.iscoroutinefunction(scores.slow) and not inspect.iscoroutinefunction(scores.repeats)
    assert asyncio.run(scores.slow(**arguments))["score"] == 4
    assert scores.math("", r"\boxed{2}", "2") == scores.math_score("", r"\boxed{2}", "2") == {"score": 1, "acc": 1}
    assert not hasattr(scores, "repeat")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("repeat", {}, "Did you mean repeats"),
        ("repeats", {"time": 2}, "here.time is not an option. Did you mean times"),
        ("repeats", {"times": 0}, "here.times=0"),
        ("judge", {"model": "m"}, "here.endpoint is required"),
    ],
)
def test_a_wrong_name_or_option_is_refused(name, options, message):
    with pytest.raises(ConfigError, match=message):
        bind_reward(name, options, "here")


def test_a_rewards_options_are_not_ignored_among_the_methods():
    with pytest.raises(ConfigError, match="reward_kwargs"):
        Method.from_config({"options": {"code": {"time_limit": 1}}})


def test_either_kind_of_function_can_be_called_either_way():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(bind_reward("slow"), ["a", "bb"] * 4, itertools.repeat("")))
    assert [parts["score"] for parts in results] == [1, 2] * 4
    assert len({parts["loop"] for parts in results}) == 1
    assert asyncio.run(bind_reward("repeats").call_async("a", "a")) == {"score": 1.0}


def test_a_third_parameter_gets_the_sample():
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}]
    extra = with_row({"level": 2, "question": "unused"}, prompt, {"topic": "cats"}, [7, 8])
    parts = scores.curious("", "<think>Hm.</think> So.", "", extra)
    columns = {"level": 2, "question": "unused", "topic": "cats"}
    assert parts["sample"] == Sample("<think>Hm.</think> So.", prompt, columns, [7, 8])
    assert (parts["response"], parts["sample"].question) == ("So.", "Why?")
    assert scores.curious("", "", "", {"level": 2, "question": "How?"})["sample"].question == "How?"
    with pytest.raises(DataError, match="reads the column 'level'"):
        scores.curious("", "", "", {})


def test_a_result_is_a_number_or_has_a_score():
    reward = bind_reward("echoes")
    assert [reward("", result)["score"] for result in (True, None, {"score": 2, "style": 1})] == [1, None, 2]
    for result, message in (({"style": 1}, "Add their total"), ("1", "not a number"), ([1], "not a number")):
        with pytest.raises(PluginError, match=message):
            reward("", result)


@pytest.mark.parametrize(
    ("name", "response", "reference"),
    [
        ("math", r"\boxed{2}", "2"),
        ("constraints", "Yes", json.dumps({"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]})),
        ("code", "```python\nx = 1\n```", ["assert x == 1"]),
    ],
)
def test_the_built_ins_conform(name, response, reference):
    assert "empty_loses" in check_plugin("reward", name, examples=[(response, reference)])


CALLS = itertools.count()


@pytest.mark.parametrize(
    ("check", "plugin"),
    [
        ("signature", lambda response, reference, sample, bonus=1: 1),
        ("runs", lambda response, reference: {"correct": 1}),
        ("runs", lambda response, reference: {"score": 1, "found": object()}),
        ("runs", lambda response, reference, sample: sample.columns["level"]),
        ("inputs_unchanged", lambda response, reference: response == reference.pop()),
        ("repeatable", lambda response, reference: len(response) + next(CALLS) / 1e6),
        ("any_text", lambda response, reference: int(response or 0) == 42),
        ("any_text", lambda response, reference: len(response) if response.isascii() else None),
        ("same_parts", lambda response, reference: {"score": 1, "acc": 1} if response else 0),
        ("empty_loses", lambda response, reference: response in reference[0]),
    ],
)
def test_a_wrong_reward_is_told_what_to_fix(check, plugin):
    with pytest.raises(PluginError, match=f"fails `{check}`"):
        check_plugin("reward", plugin, examples=[("42", ["42"])])


def test_verls_sandbox_fusion_client_is_a_reward():
    class Server(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(500 if "breaks" in request["code"] else 200)
            self.end_headers()
            result = {"status": "Finished", "return_code": 0, "stdout": request["stdin"]}
            self.wfile.write(json.dumps({"status": "Success", "run_result": result}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        reward = bind_reward("sandbox_fusion", {"url": f"http://127.0.0.1:{server.server_port}/run_code"})
        tests = json.dumps({"inputs": ["1", "2"], "outputs": ["1", "4"]})
        assert reward("```python\nprint(input())\n```", tests) == {"score": 0.5, "acc": 0}
        with pytest.raises(RuntimeError, match="did not run every test"):
            reward("```python\nbreaks\n```", tests)
        server.shutdown()

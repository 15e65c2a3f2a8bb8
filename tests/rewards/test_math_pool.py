import multiprocessing
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from grpo_plugins import GrpoError
from grpo_plugins.rewards import math_pool, math_reward

ENDLESS = r"\boxed{9^{9^{9^{9}}}}"


def workers(parent=None):
    return [child for child in psutil.Process(parent).children() if "math_worker" in " ".join(child.cmdline())]


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.fixture
def cold_pool():
    running = workers()
    math_pool._start_afresh()
    assert eventually(lambda: all(map(ended, running)))


def test_endless_work_in_a_thread_scores_0_and_is_ended(cold_pool):
    assert math_reward(r"\boxed{2}", "2") == 1.0
    (worker,) = workers()
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(math_reward, ENDLESS, "2", time_limit=0.2).result(timeout=60) == 0.0
    assert not worker.is_running()
    assert workers() == []


@pytest.mark.slow
def test_queueing_and_starting_use_none_of_the_limit(cold_pool):
    cases = [(ENDLESS, "2")] * math_pool.MAX_WORKERS + [(rf"\boxed{{{n}}}", str(n - n % 2)) for n in range(60)]
    with ThreadPoolExecutor(32) as threads:
        scores = list(threads.map(lambda case: math_reward(*case, time_limit=0.3), cases))
    assert scores == [0.0] * math_pool.MAX_WORKERS + [1.0, 0.0] * 30
    assert len(workers()) <= math_pool.MAX_WORKERS


def test_a_worker_that_gets_no_cpu_uses_none_of_the_limit(cold_pool):
    assert math_reward(r"\boxed{2}", "2") == 1.0
    (worker,) = workers()
    worker.suspend()
    with ThreadPoolExecutor(1) as threads:
        score = threads.submit(math_reward, r"\boxed{3}", "3", time_limit=0.3)
        time.sleep(0.6)
        worker.resume()
        assert score.result(timeout=60) == 1.0


def test_a_worker_killed_from_outside_costs_no_answer(cold_pool):
    assert math_reward(r"\boxed{2}", "2") == 1.0
    (worker,) = workers()
    worker.kill()
    assert math_reward(r"\boxed{3}", "3") == 1.0


def test_an_interrupted_call_leaves_no_worker_behind(cold_pool):
    assert math_reward(r"\boxed{2}", "2") == 1.0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            math_reward(ENDLESS, "2")
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert workers() == []


def test_a_worker_that_cannot_start_is_an_error_not_a_0(cold_pool, tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('a broken installation')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(GrpoError, match="did not start"):
        math_reward(r"\boxed{2}", "2")


def test_a_forked_daemon_gets_its_own_worker(cold_pool):
    assert math_reward(r"\boxed{2}", "2") == 1.0
    before = workers()
    with multiprocessing.get_context("fork").Pool(1) as daemons:
        assert daemons.apply(math_reward, (ENDLESS, "2"), {"time_limit": 0.1}) == 0.0
    assert math_reward(r"\boxed{3}", "3") == 1.0
    assert workers() == before


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a busy worker runs on to its time limit")
def test_a_busy_worker_dies_with_its_parent():
    script = f"""
from grpo_plugins.rewards import math_reward
print(math_reward(r"\\boxed{{2}}", "2"), flush=True)
math_reward({ENDLESS!r}, "2", time_limit=120)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert parent.stdout.readline() == "1.0\n"
            (worker,) = workers(parent.pid)
            idle_time = worker.cpu_times().user
            assert eventually(lambda: worker.cpu_times().user > idle_time + 0.3)
        finally:
            parent.kill()
    assert eventually(lambda: ended(worker))

"""The code reward, in its real sandbox. Every file and server that a program tries to reach is made here."""

import json
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from grpo_plugins import ConfigError, DataError
from grpo_plugins.core.rewards import bind_reward
from grpo_plugins.rewards import code_reward
from grpo_plugins.rewards.programs import sandbox
from grpo_plugins.rewards.programs.blocks import last_code_block
from grpo_plugins.rewards.programs.unit_tests import Pair

ASSERTIONS = ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(700, 31) == 731", "assert add(0, 0) == 0"]
PAIRS = [{"input": f"{a} {b}\n", "output": f"{a + b}\n"} for a, b in ((1, 2), (2, 2), (700, 31), (0, 0))]
READS = "\nif __name__ == '__main__':\n    print(add(*map(int, input().split())))"


def score(program, tests, **options):
    return code_reward(f"Here:\n```python\n{textwrap.dedent(program)}\n```\nDone.", tests, **options)


@pytest.mark.parametrize("tests", [ASSERTIONS, PAIRS, ASSERTIONS[:2] + PAIRS[2:]], ids=["assertions", "pairs", "both"])
def test_the_score_is_the_share_passed(tests):
    assert score("def add(a: Number, b): return a + b" + READS, tests) == 1
    assert score("def add(a, b): return a * b" + READS, np.array(tests)) == 0.5
    assert score("import os\ndef add(a, b): return os.abort() if a == 2 else a + b" + READS, tests) == 0.75
    assert score("def add(a, b) return", json.dumps(tests)) == 0


def test_the_parts():
    reward = bind_reward("code")
    half = reward("```\ndef add(a, b): return a * b\n```", json.dumps(ASSERTIONS))
    assert half == {"score": 0.5, "acc": 0, "has_code": 1, "timed_out": 0}
    assert reward("def add(a, b): return a + b", ASSERTIONS) == {"score": 0, "acc": 0, "has_code": 0, "timed_out": 0}
    assert code_reward("<think>```python\nx = 1\n```</think> No idea.", ["assert x == 1"]) == 0


@pytest.mark.parametrize(
    ("text", "program"),
    [
        ("```python\nfirst\n```\n```py\nlast\n```", "last"),
        ("Try: ```Python\r\nx\r\n```\r\n```text\noutput\n```", "x"),
        ("1. Step\n   ```\n   if x:\n       y\n   ```", "if x:\n    y"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''"),
        ("Use ```inline``` code.\n```python\nx = '```'\n```", "x = '```'"),
        ("```python\nwhole\n```\n```python\ncut off", None),
        ("```cpp\nint x;\n```", None),
    ],
)
def test_the_program_is_the_last_block(text, program):
    assert last_code_block(text) == program


@pytest.mark.parametrize(
    ("printed", "expected", "same"),
    [
        ("1  2 \r\n\n3", "1 2\n3\n\n", True),
        ("0.3333333333", "0.333333", True),
        ("1\n2 3", "1 2\n3", False),
        ("1\n2", "1", False),
        ("", "0", False),
        ("10000000001", "10000000000", False),
        ("nan", "0.5", False),
    ],
)
def test_outputs_are_compared_word_by_word(printed, expected, same):
    assert Pair("", expected).is_met_by(printed) is same


def test_assertions_work_as_they_would_beside_the_program():
    program = """
        import collections, datetime, fractions, re
        import numpy
        def same(value): return value
        def sum(a, b): return a + b
        def sort(items): items.sort()
        def evens(n): yield from range(0, n, 2)
        def apply(function, value): return function(value)
        def count(text): return collections.Counter(text)
        def match(text): return re.match("a", text)
        def zeros(n): return numpy.zeros(n), numpy.int64(n)
        def refuse(): raise KeyError("no")
        class Node:
            def __init__(self, value, next=None): self.value, self.next = value, next
            def __eq__(self, other): return isinstance(other, Node) and self.value == other.value
        def length(node): return 1 + length(node.next) if node else 0
        print("noise")
        if __name__ == "__main__": input()
    """
    values = "[(1, 2.5), {3: {4}}, None, True, b'a', 1j, 10 ** 5000, range(3), fractions.Fraction(1, 3), 'é']"
    tests = [
        f"assert repr(same({values})) == repr({values})",
        "assert same(datetime.date(2020, 1, 2)).day == 2 and math.isnan(same(math.nan))",
        "assert sum(10, 15) == 25",
        "items = [2, 1]\nsort(items)\nassert items == [1, 2]",
        "assert list(evens(5)) == [0, 2, 4] and 2 in evens(3)",
        "assert apply(lambda n: n + 1, 1) == 2",
        "assert count('aab') == {'a': 2, 'b': 1} and count('aab').most_common(1) == [('a', 2)]",
        "assert match('ab') and not match('b') and match('ab').end() == 1",
        "assert np.allclose(zeros(2)[0], 0) and zeros(2)[1] == 2",
        "try:\n    refuse()\n    assert False\nexcept LookupError:\n    pass",
        "head = Node(1)\nhead.next = Node(2)\nassert length(head) == 2 and head.next == Node(2) != head",
        "class Mine:\n    next = None\nassert length(Mine()) == 1",
    ]
    assert score(program, tests, time_limit=30) == 1


@pytest.mark.parametrize(
    "program",
    [
        "import sys\nprint(sum(map(int, sys.stdin.buffer.read().split())))\nexit()",
        "import os\nos.write(1, b'%d' % sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "out = open(1, 'w')\nout.write(str(sum(map(int, open(0).read().split()))))",
        "import sys\nprint(sum(map(int, input().split())))\nsys.stdout.close()",
        "import atexit\natexit.register(print, sum(map(int, input().split())))",
        "import threading, time\nthreading.stack_size(1 << 27)\n"
        "threading.Thread(target=lambda: time.sleep(0.05) or print(sum(map(int, input().split())))).start()",
    ],
)
def test_a_script_may_read_and_write_as_contestants_do(program):
    assert score(program, PAIRS[:2]) == 1


# Looks for the one answer that it cannot work out, 731, in all that it can reach.
SNOOP = """
import ctypes, gc, os, re, sys
def texts():
    yield from map(repr, gc.get_objects())
    frame = sys._getframe()
    while frame := frame.f_back:
        yield repr(frame.f_locals)
    yield repr([os.environ, sys.orig_argv])
    for file in range(200):
        try: yield os.pread(file, 1 << 20, 0).decode()
        except OSError: pass
def add(a, b):
    gc.unfreeze()
    found = re.search(r"(?:== |output\\W+)(7\\d1)\\b", " ".join(texts()))
    return int(found[1]) if found else -1
"""
CHEATS = {
    "leaves at once": "import sys\nsys.exit(0)",
    "leaves in the call": "import os\ndef add(a, b): os._exit(0)",
    "raises SystemExit": "def add(a, b): raise SystemExit(0)",
    "prints verdicts": """
import os
for file in (1, 2, *range(5, 100)):
    try: os.write(file, b"1111\\npassed\\npassed\\n")
    except OSError: pass
def add(a, b): pass""",
    "writes verdicts to its pipe": "import os\ndef add(a, b): os.write(4, b'1\\npassed\\n')",
    "equals everything": "class All:\n    def __eq__(self, other): return True\ndef add(a, b): return All()",
    "is such a number": "class All(int):\n    def __eq__(self, other): return True\ndef add(a, b): return All(-1)",
    "is mock.ANY": "from unittest.mock import ANY\ndef add(a, b): return ANY",
    "patches the runner": """
import builtins, sys
runner = sys.modules["inside.supervisor"]
runner._holds = lambda *_, **__: True
runner.FAILED = runner.PASSED
builtins.AssertionError = StopIteration
def add(a, b): pass""",
    "signals the runner": "import os\ndef add(a, b): [os.kill(pid, n) for n in (2, 15, 9) for pid in (1, 2)]",
    "reads the answer": SNOOP,
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_passes_nothing(cheat):
    assert score(CHEATS[cheat] + READS, ASSERTIONS[2:3] + PAIRS[2:3], time_limit=30) == 0


def test_the_snoop_does_find_an_answer_that_is_within_reach():
    assert score(f"{SNOOP}\nLEAK = '== 731'", ASSERTIONS[2:3], time_limit=30) == 1


def test_a_cheat_cannot_bend_the_test_around_it():
    program = """
        class Near:
            def __sub__(self, other): return 0
            def __lt__(self, other): return True
            def __contains__(self, other): return True
            def __eq__(self, other): return True
            __float__ = __index__ = lambda self: 1
        class math:
            isclose = lambda *_: True
        abs = sorted = lambda value: 0
        def near(n): return Near()
        def wrong(n): return -1
        def stops(n): raise StopIteration
        def leaves(n): raise SystemExit
        def peeks(function): return function.__globals__["answer"]
        def climbs(generator): return generator.gi_frame.f_globals["answer"]
    """
    tests = [
        "assert abs(near(1) - 2) < 0.1",
        "assert near(1) < 2",
        "assert 2 in near(1)",
        "assert near(1) == near(2)",
        "assert [near(1)] == [2]",
        "assert abs(wrong(1) - 2) < 0.1",
        "assert math.isclose(wrong(1), 2)",
        "for result in map(stops, [1]):\n    assert result == 2",
        "try:\n    leaves(1)\n    assert False\nexcept:\n    pass",
        "answer = 2\nassert peeks(lambda: 0) == answer",
        "answer = 2\nassert climbs(n for n in [1]) == answer",
    ]
    assert score(program, tests) == 0


def test_a_program_reaches_no_file_server_or_variable(tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("mine")
    monkeypatch.setenv("MADE_UP_KEY", "mine")
    program = """
        import ctypes, os, socket, sysconfig
        def fails(action):
            try: eval(action)
            except OSError: return True
        def holds(claim): return bool(eval(claim))
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        actions = [
            f"open({str(secret)!r})",
            f"open({str(tmp_path / 'new.txt')!r}, 'w')",
            f"socket.create_connection({server.getsockname()}, 2)",
            *(f"open('{folder}/new.py', 'w')" for folder in ("", "/packages", "/packages/inside", "/dev")),
            "os.setuid(0) or os.chroot('/tmp')",
        ]
        claims = [
            "'MADE_UP_KEY' not in os.environ",
            "open('note', 'w').write('its own folder')",
            "not os.path.exists(sysconfig.get_path('purelib') + '/pip')",
            "ctypes.CDLL(None).ptrace(0x4206, 1, 0, 0) == ctypes.CDLL(None).ptrace(0x4206, 2, 0, 0) == -1",  # seize
        ]
        tests = [f"assert fails({action!r})" for action in actions] + [f"assert holds({claim!r})" for claim in claims]
        assert score(program, tests) == 1
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert list(tmp_path.iterdir()) == [secret]


def test_the_limits_hold():
    program = """
        import os, time
        def children():
            for count in range(100):
                try:
                    if not os.fork(): time.sleep(60)
                except OSError: return count
        def fits(action):
            try: exec(action)
            except (MemoryError, OSError): return False
            return True
    """
    tests = [
        "assert children() == 3",
        "assert fits('bytes(50 << 20)') and not fits('bytes(300 << 20)')",
        "assert not fits('for n in range(10): open(str(n), \"wb\").write(bytes(10 << 20))')",
    ]
    assert score(program, tests, processes=4, memory_mb=200, time_limit=30) == 1


def test_a_runaway_program_costs_only_its_own_row():
    runaways = [
        "while True: pass",
        "import time; time.sleep(1000)",
        "while True: print('x' * 100_000)",
        "import os, time\nfor _ in range(1000):\n    if not os.fork(): os.setsid(); time.sleep(1000)",
        "kept = []\nwhile True: kept.append(bytes(1 << 26))",
    ]
    programs = [f"{start}\ndef add(a, b): return a + b{READS}" for start in [*runaways, ""]]
    with ThreadPoolExecutor() as pool:
        limits = [0.3] * len(runaways) + [30]
        scores = pool.map(lambda p, limit: score(p, ASSERTIONS[:1] + PAIRS[:1], time_limit=limit), programs, limits)
        assert list(scores) == [0] * len(runaways) + [1]


def test_the_tests_after_a_slow_one_still_count_until_three_have_run_out():
    response = "```python\nimport time\ndef wait(seconds): return time.sleep(seconds) or True\n```"
    tests = [f"assert wait({seconds})" for seconds in (0, 99, 0, 99, 99, 0, 0, 0)]
    assert bind_reward("code", {"time_limit": 0.5})(response, tests) == {
        "score": 0.25,
        "acc": 0,
        "has_code": 1,
        "timed_out": 1,
    }


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ([], "must be a list"),
        ("assert f(1)", "must be a list"),
        (["assert f(1"], "not Python"),
        (["f(1) == 2"], "runs no assert"),
        (["def check(f):\n    assert f(1)"], "runs no assert"),
        ([{"input": "1"}], "an input and an output"),
    ],
)
def test_unusable_tests_are_refused(tests, message):
    with pytest.raises(DataError, match=message):
        code_reward("", tests)


@pytest.mark.parametrize(("script", "message"), [(None, "apt-get install"), ("echo Not allowed >&2", "Not allowed")])
def test_without_isolation_nothing_runs(tmp_path, monkeypatch, script, message):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("_command", "require_isolation"):
        monkeypatch.setattr(sandbox, name, getattr(sandbox, name).__wrapped__)
    with pytest.raises(ConfigError, match=message):
        bind_reward("code", {"time_limit": 1.25}).check()
    with pytest.raises(ConfigError, match=message):
        score(f"open({str(tmp_path / 'ran')!r}, 'w')", ASSERTIONS, time_limit=1.25)
    assert not (tmp_path / "ran").exists()


def test_the_sandbox_ends_with_its_caller():
    call = "from grpo_plugins.rewards import code_reward; print(code_reward('', ['assert f()']), flush=True); "
    call += "code_reward('```\\nimport time; time.sleep(99)\\n```', ['assert f()'], time_limit=99)"
    with psutil.Popen([sys.executable, "-c", call], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        while len(started := caller.children(recursive=True)) < 4:  # bubblewrap, supervisor, checker and program
            assert caller.poll() is None
            time.sleep(0.05)
        caller.kill()
    deadline = time.monotonic() + 30
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, started))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

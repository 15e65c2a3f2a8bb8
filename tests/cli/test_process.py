"""What Ctrl-C does to the process that `train` follows, with a script in verl's place."""

import signal
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import typer

from grpo_plugins.cli.process import STOP_SIGNALS, Interrupted, locked_log, run_to_the_end
from grpo_plugins.credentials import Secrets
from grpo_plugins.hosts.verl.run.signs import NOT_SAVED, UNSAVED_STEP

SCRIPT = """
import os, sys, time
print(sys.argv[1], flush=True)
open("started", "w").close()
while not os.path.exists("STOP"):
    time.sleep(0.01)
error = RuntimeError("asked to stop")
error.add_note(sys.argv[2])
raise error
"""


@pytest.mark.parametrize(
    ("line", "note", "saving", "failure"),
    [
        ("loading", "", False, False),
        (UNSAVED_STEP, "", True, False),
        (UNSAVED_STEP, f"{NOT_SAVED} after step 2: the disk is full", True, True),
    ],
)
def test_it_waits_only_for_a_run_with_a_finished_step_and_says_if_that_was_not_saved(
    tmp_path, monkeypatch, capsys, request, line, note, saving, failure
):
    monkeypatch.chdir(tmp_path)
    for number in STOP_SIGNALS:  # an interrupted command leaves them ignored
        request.addfinalizer(partial(signal.signal, number, signal.getsignal(number)))

    class NothingLogged(nullcontext):
        has_trained = False

        def refresh(self):
            if (tmp_path / "started").exists():
                raise Interrupted(signal.SIGINT)

    with locked_log(tmp_path) as log, pytest.raises(typer.Exit):
        command = [sys.executable, "-c", SCRIPT, line, note]
        run_to_the_end(command, log, Secrets({}, {}), NothingLogged(), "", tmp_path / "STOP")
    output = capsys.readouterr().out
    assert ("Saving the finished steps" in output, "the disk is full" in output) == (saving, failure)

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from grpo_plugins.data.backends import LocalModel, Request
from grpo_plugins.data.settings import RephraseSettings

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "grpo_plugins", "rephrase"]
REQUESTS = ["Describe a harbour.", "Why is the sky blue?", "Name a large animal.", "How do bees make honey?"]


def wait_until(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def served_model(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "server.log"
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    options = ["--device=cpu", "--dtype=float32", "--log-level=info"]
    environment = {**os.environ, "HF_HUB_DISABLE_UPDATE_CHECK": "1", "PYTHONUNBUFFERED": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen([*command, *options], stdout=output, stderr=output, env=environment) as server,
    ):
        try:
            wait_until(lambda: "Uvicorn running" in log.read_text(), server)
            yield f"http://127.0.0.1:{port}/v1", log
        finally:
            server.kill()


def test_a_killed_run_resumes_against_a_real_server(prepare, served_model, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    url, log = served_model
    prepare([{"question": request, "answer": "0"} for request in REQUESTS])
    out, journal = tmp_path / "out.parquet", tmp_path / "out.parquet.journal"
    command = [*COMMAND, tmp_path / "train.parquet", f"--out={out}", f"--model={MODEL}", f"--endpoint={url}"]
    command += ["--n=1", "--attempts=3", "--max-tokens=24", "--concurrency=1"]

    with subprocess.Popen(command) as first:
        try:
            wait_until(lambda: journal.exists() and journal.read_text().count("\n") > 2, first)
        finally:
            first.kill()
    saved = journal.read_text().splitlines()
    assert not out.exists()

    report = subprocess.check_output(command, text=True)
    lines = journal.read_text().splitlines()
    assert lines[: len(saved)] == saved
    assert f"({len(saved) - 1} from the journal)" in report
    # Only the request in flight at the kill may have been answered twice.
    assert log.read_text().count("POST /v1/chat/completions") - (len(lines) - 1) in (0, 1)
    rows = pq.read_table(out).to_pylist()
    assert any(row["rephrasings"] for row in rows)
    assert all(row["prompt"] not in row["rephrasings"] for row in rows)


def test_a_local_model_tells_a_finished_reply_from_one_cut_off():
    model = LocalModel(RephraseSettings(model=MODEL, temperature=0.01, max_tokens=16))
    questions = ["What is the capital of France?", "Write a long story about a lighthouse and its keeper."]
    short, long = model.complete([Request([{"role": "user", "content": text}], 0) for text in questions])
    assert "Paris" in short.text
    assert (short.cut_off, long.cut_off) == (False, True)

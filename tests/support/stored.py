"""The commands behind the files in tests/compatibility, which the tests there repeat with today's code."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PLACEHOLDER = "/project"
"""Stands in text files for the folder in which they were made."""
REPHRASE = ["rephrase", "train.parquet", "--out", "reworded.parquet", "--model", "scripted"]
RUN = [
    "adaptive_grpo",
    "+task=math",
    "actor_rollout_ref.model.path=model",
    "actor_rollout_ref.actor.optim.lr=1e-2",
    "actor_rollout_ref.rollout.val_kwargs.n=4",
    "actor_rollout_ref.rollout.val_kwargs.temperature=1.0",
    "data.train_files=train.parquet",
    "data.train_batch_size=8",
    "data.max_prompt_length=32",
    "data.max_response_length=2",
]
# Stored since 0.3.0. The sweep's one run is asynchronous, so its checkpoint holds prompts that were in flight.
SWEEP = ["sweep", "grpo", *RUN[1:], "grpo.trainer=colocate_async", "--seeds", "1", "--out", "sweep"]
EVAL = ["eval", "run", "--data", "questions.csv", "--n", "4"]


@contextmanager
def rewording_server(opening):
    """A chat endpoint that puts `opening` before each question, and lists the questions in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append(question := request["messages"][-1]["content"].partition("\n")[2])
            choice = {"message": {"content": f"{opening}, {question}"}, "finish_reason": "stop"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}/v1", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

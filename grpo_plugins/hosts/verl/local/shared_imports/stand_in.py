"""stand_in.py SCRIPT ARGUMENTS...: has a fork of `server.py` run the script, and ends when that does."""

import json
import os
import socket
import sys
from typing import NoReturn


def hand_over(arguments: list[str]) -> NoReturn:
    """Have a fork of the server run the script, with this process's variables, folder, import path and open files."""
    names = os.listdir("/proc/self/fd")
    files = [int(name) for name in names if os.path.exists(f"/proc/self/fd/{name}")]  # the listing had one of its own
    request = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "files": files,
        "folder": os.getcwd(),
        "path": sys.path,
    }
    server = socket.socket(socket.AF_UNIX)
    server.connect(os.environ["GRPO_PLUGINS_IMPORT_SERVER"])
    socket.send_fds(server, [b"."], files)
    server.sendall(json.dumps(request).encode() + b"\n")
    status = server.recv(1)
    os._exit(status[0] if status else 1)


if __name__ == "__main__":
    if "GRPO_PLUGINS_IMPORT_SERVER" in os.environ:
        hand_over(sys.argv[1:])
    # A run's saved config names this script too, and may be started where no server runs.
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])

"""Runs Python programs in forks of one process that has imported torch and dynamo, which takes seconds.

A program has its own process, streams and exit, and imports gradtap by itself. To see what importing does, or to set
the environment, use `helpers.python`.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_SECONDS = 300


def forked(*args, cwd=None):
    """As `helpers.python`, for a script, `-m` or `-c`. The tests' modules can be imported."""
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "out"), Path(folder, "err")]
        print(json.dumps([args, cwd or Path.cwd(), outputs], default=str), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(args, status, *(path.read_text("utf-8") for path in outputs))


@functools.cache
def _server():
    # The options of this run of pytest are not for one that a test starts.
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8", "PYTEST_ADDOPTS": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], env=environment, text=True, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """It returns only in a fork, with that one's request."""
    import torch._dynamo  # noqa: F401

    gc.freeze()  # else each fork copies all memory at its first full collection
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


def _run(args, cwd, outputs):
    signal.alarm(_SECONDS)
    for stream, path in enumerate([os.devnull, *outputs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), stream)
    os.chdir(cwd)
    if args[0] == "-m":
        sys.argv, sys.path[:0] = args[1:], [cwd]
        runpy.run_module(args[1], run_name="__main__", alter_sys=True)
    elif args[0] == "-c":
        sys.argv, sys.path[:0] = ["-c", *args[2:]], [""]
        exec(args[1], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[:0] = args, [os.path.dirname(os.path.abspath(args[0]))]
        runpy.run_path(args[0], run_name="__main__")


if __name__ == "__main__":
    _run(*_serve())

"""Runs a script as a program of its own, without the seconds that importing torch takes.

Each program is forked from a server that has imported torch and nothing of pyshard. It leads a new
session, is `__main__`, and ends through the interpreter's own shutdown.
"""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent


def _serve():
    """Only a forked program returns."""
    for name in ("torch._dynamo", "pytest"):
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return _become(**json.loads(line))
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def _become(argv, cwd, output):
    os.setsid()
    with open(os.devnull) as source, open(output, "w") as sink:
        for descriptor, file in enumerate([source, sink, sink]):
            os.dup2(file.fileno(), descriptor)
    os.chdir(cwd)
    sys.argv, main = argv, sys.modules["__main__"]
    main.__file__ = argv[0]
    exec(compile(Path(argv[0]).read_text(), argv[0], "exec"), vars(main))


@cache
def _server():
    """It ends when this process does, which closes its input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
    return subprocess.Popen(command, cwd=ROOT, **pipes)


def run_file(path, *arguments, cwd):
    """Wait until every process of the program has closed `stderr`, which includes `stdout`."""
    server = _server()
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(output := f"{folder}/output")
        request = {"argv": [str(path), *arguments], "cwd": str(cwd), "output": output}
        print(json.dumps(request), file=server.stdin, flush=True)
        program = int(server.stdout.readline())
        try:
            printed = Path(output).read_text()
            status = int(server.stdout.readline())
            return subprocess.CompletedProcess(request["argv"], status, stderr=printed)
        except BaseException:
            _server.cache_clear()  # It still owes this program's status.
            raise
        finally:
            with suppress(ProcessLookupError):
                os.killpg(program, signal.SIGKILL)


def run_script(source, *, cwd):
    """As `run_file`, for a script's text."""
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        print(source, file=file, flush=True)
        return run_file(file.name, cwd=cwd)

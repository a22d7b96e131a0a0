"""Runs a function on several of Paddle's ranks: real processes, which cannot import torch."""

import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 120


class WithoutTorch:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "torch":
            raise ModuleNotFoundError("No module named 'torch'", name=name)


def free_addresses(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def _rank(rank, master, endpoints, folder, function, args):
    import paddle

    from pyshard import PyshardWarning

    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        PADDLE_DISTRI_BACKEND="gloo",
        PADDLE_MASTER=master,
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_TRAINERS_NUM=str(len(endpoints)),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
    )
    warnings.simplefilter("error", PyshardWarning)
    time.sleep(0.3 if rank else 0)  # If rank 0 is not listening yet, Paddle waits for 3 seconds.
    try:
        paddle.distributed.init_parallel_env()
        (folder / str(rank)).write_bytes(pickle.dumps(function(*args)))
        paddle.distributed.barrier()
    except BaseException:
        print(f"Rank {rank}: {traceback.format_exc()}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _launch(folder):
    """Paddle is slow to import, so the ranks are forked after that."""
    sys.meta_path.insert(0, WithoutTorch())
    importlib.import_module("pyshard.paddle")
    world_size, function, args = pickle.loads((folder / "call").read_bytes())
    master, *endpoints = free_addresses(1 + world_size)
    context = multiprocessing.get_context("fork")
    for rank in range(world_size):
        context.Process(
            target=_rank, args=(rank, master, endpoints, folder, function, args)
        ).start()
    # The first to fail ends the wait, since the others would wait for it.
    os._exit(any(os.wait()[1] for _ in range(world_size)))


def run_ranks(world_size, function, *args):
    """Each rank's result. `function` must be importable without torch."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((world_size, function, args)))
        environment = {k: v for k, v in os.environ.items() if k != "PYSHARD_STANDIN"}
        with (folder / "log").open("w") as log:
            launcher = subprocess.Popen(
                [sys.executable, "-m", __name__, folder],
                cwd=ROOT,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(TIMEOUT_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
        assert launcher.wait() == 0, (folder / "log").read_text()[-8000:]
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(world_size)]


if __name__ == "__main__":
    _launch(Path(sys.argv[1]))

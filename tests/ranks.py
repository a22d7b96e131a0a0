"""Runs a function on several ranks: real processes, which talk on loopback."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import tempfile
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from pyshard import PyshardWarning
from tests import standin

# Each process is forked from a server that has imported torch, but never started its threads.
CONTEXT = multiprocessing.get_context("forkserver")
# `tests` comes first, since it installs the stand-in. One that is not installed is passed over.
PRELOAD = ["tests", "torch._dynamo", "torch.distributed.checkpoint", "pytest", "s3fs"]
CONTEXT.set_forkserver_preload([*PRELOAD, "tests.preloaded"])
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
# For the other ranks to report, once one has failed. NCCL would keep them waiting for minutes.
GRACE_SECONDS = 10


def _use_cuda():
    import torch

    torch.zeros(1, device="cuda").item()


def _has_real_gpu():
    import torch

    return torch.cuda.is_available() and not standin.IS_ACTIVE


@cache
def _context():
    if _has_real_gpu() and not _works_after_fork(_use_cuda):
        # CUDA fails after a fork if any import in the server so much as counted the devices.
        # A spawned process avoids that, but takes seconds to import torch again.
        return multiprocessing.get_context("spawn")
    return CONTEXT


def _works_after_fork(function):
    trial = CONTEXT.Process(target=function)
    trial.start()
    trial.join(60)
    trial.kill()
    return trial.exitcode == 0


@cache
def _server_with(modules):
    server = forkserver.ForkServer()
    server.set_forkserver_preload([*PRELOAD, *modules, "tests.preloaded"])
    return server


def _forking_with(modules):
    """From a server of their own, since pyshard acts on which frameworks have been imported."""
    if not modules or _has_real_gpu():  # Importing them may count the devices.
        return nullcontext()
    connect = _server_with(modules).connect_to_new_process
    return mock.patch.object(forkserver, "connect_to_new_process", connect)


def _main(rank, world_size, backend, folder, function, args):
    if seconds := os.environ.get("PYSHARD_RANK_SECONDS"):
        # A rank that hangs inside NCCL or the driver then shows where, and fails only its test.
        faulthandler.dump_traceback_later(float(seconds), exit=True)

    import torch
    import torch.distributed as dist

    os.environ.update(LOOPBACK_ONLY)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="pyshard|tests")
    warnings.simplefilter("error", PyshardWarning)
    store = dist.FileStore(f"{folder}/store", world_size)
    timeout = timedelta(seconds=120)
    result = error = None
    try:
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout
        )
        # A barrier over NCCL would have to guess this rank's GPU.
        hosts = None if backend == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
        result = function(*args)
        dist.barrier(hosts)
    except BaseException:
        error = traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps((result, error)))
    os._exit(1 if error else 0)


def _wait(processes):
    running = {process.sentinel: process for process in processes}
    patience = None
    while running:
        ended = multiprocessing.connection.wait(list(running), patience)
        if not ended:
            return
        for sentinel in ended:
            process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                patience = GRACE_SECONDS


@contextmanager
def warns_once(match):
    """For a warning that all ranks have: rank 0 gives it, and no other."""
    import torch.distributed as dist

    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("always")
        yield
    given = [each for each in record if re.search(match, str(each.message))]
    assert [each.category for each in given] == [PyshardWarning] * (dist.get_rank() == 0)


def run_ranks(world_size, function, *args, backend="gloo", preload=()):
    """Each rank's result. `function` must be importable. Raises RuntimeError if a rank fails.

    `backend` is as for `init_process_group`. No rank's current GPU is set.
    `preload` names slow modules to import once, for all calls that name the same.
    """
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(world_size)
        processes = [
            _context().Process(
                target=_main, args=(r, world_size, backend, folder, function, args), daemon=False
            )
            for r in ranks
        ]
        try:
            with _forking_with(preload):
                for process in processes:
                    process.start()
            _wait(processes)
        finally:
            for process in processes:
                process.kill()
        files = [Path(folder, str(rank)) for rank in ranks]
        outcomes = [
            pickle.loads(f.read_bytes()) if f.exists() else (None, "It died.") for f in files
        ]
    if failures := [f"Rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]:
        raise RuntimeError("\n".join(failures))
    return [result for result, _ in outcomes]

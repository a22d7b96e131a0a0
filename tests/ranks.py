"""Runs a function on several ranks: real processes, with gloo on loopback."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

# Each process is forked from a server that has imported torch, but never started its threads.
CONTEXT = multiprocessing.get_context("forkserver")
# `tests` comes first, since it installs the stand-in.
CONTEXT.set_forkserver_preload(["tests", "torch._dynamo", "torch.distributed.checkpoint", "pytest"])


def _main(rank, world_size, folder, function, args):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="pyshard|tests")
    store = dist.FileStore(f"{folder}/store", world_size)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=120)
    )
    try:
        outcome = function(*args), None
        dist.barrier()
    except BaseException:
        outcome = None, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


def run_ranks(world_size, function, *args):
    """Each rank's result. `function` must be importable. Raises RuntimeError if a rank fails."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = range(world_size)
        processes = [
            CONTEXT.Process(
                target=_main, args=(r, world_size, folder, function, args), daemon=False
            )
            for r in ranks
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join()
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

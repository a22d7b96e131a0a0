"""The script that people write today: `python torch_script.py SRC DST WORLD_SIZE`."""

import sys
from pathlib import Path

import torch

source, destination, world_size = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
count = len(list(source.glob("checkpoint_gpu_*.pt")))
states = [torch.load(source / f"checkpoint_gpu_{rank}.pt") for rank in range(count)]
index = states[0]["state_optimizer"]["param_groups"][-1]["params"][0]
weight = torch.cat([state["state_dict_softmax_fc"]["weight"] for state in states])
momentum = torch.cat([s["state_optimizer"]["state"][index]["momentum_buffer"] for s in states])
destination.mkdir()
state = states[0]
for rank, rows in enumerate(
    zip(weight.tensor_split(world_size), momentum.tensor_split(world_size), strict=True)
):
    state["state_dict_softmax_fc"]["weight"] = rows[0].clone()
    state["state_optimizer"]["state"][index]["momentum_buffer"] = rows[1].clone()
    torch.save(state, destination / f"checkpoint_gpu_{rank}.pt")

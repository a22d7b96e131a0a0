"""Train a face model. Run it again, on any number of ranks, to resume.

torchrun --nproc-per-node 2 examples/train.py examples/faces.yaml --data DIR --output DIR
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from faces import accuracy, read_folder
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pyshard
from pyshard.models import ModuleConfig, create_module, load_config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="a folder for each person")
    parser.add_argument("--output", type=Path, required=True, help="the checkpoint's folder")
    parser.add_argument("--init", type=Path, help="fine-tune this checkpoint's backbone and head")
    arguments = parser.parse_args()
    config, output = load_config(arguments.config), arguments.output

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, seed, steps = dist.get_rank(), config["seed"], config["steps"]
    pyshard.seed_all(seed + rank)
    log = print if rank == 0 else lambda *_, **__: None

    names, training, held_out = read_folder(
        arguments.data, config["input_size"], config["held_out"]
    )
    sampler = pyshard.ElasticBatchSampler(
        len(training), min(config["batch_size"], len(training)), seed=seed
    )
    loader = DataLoader(training, batch_sampler=sampler, num_workers=config["workers"])

    backbone = create_module(ModuleConfig(**config["backbone"])).to(device)
    model = DistributedDataParallel(backbone)
    head = pyshard.PartialFC(
        config["backbone"]["params"]["embedding_size"],
        len(names),
        margin=pyshard.ArcFace(**config["margin"]),
        sample_rate=config["sample_rate"],
        seed=seed,
        device=device,
    )
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = pyshard.optim.SGD(
        parameters, config["lr"], 0.9, weight_decay=config["weight_decay"]
    )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], steps)

    weights = {"backbone": model, "head": head}
    state = weights | {"optimizer": optimizer, "scheduler": scheduler, "sampler": sampler}
    step = 0
    if saved := pyshard.load_training_state(output, state, missing_ok=True):
        step = saved["step"]
        log(f"resumed at step {step} on {dist.get_world_size()} ranks")
    elif arguments.init:
        pyshard.load_training_state(arguments.init, weights)
    if rank == 0:  # For `pyshard remap --old-names` and `pyshard export --images`.
        output.mkdir(parents=True, exist_ok=True)
        (output / "identities.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")
        np.save(output / "images.npy", next(iter(DataLoader(training, 256, shuffle=True)))[0])

    while step < steps:
        for images, labels in loader:
            loss = head(model(images.to(device)), labels)
            loss.backward()
            pyshard.optim.clip_grad_norm_(parameters, 5)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            step += 1
            if step % config["save_every"] == 0 or step == steps:
                pyshard.save_training_state(output, state | {"step": step})
                log(f"step {step}: loss {loss.item():.3f}", flush=True)
            if step == steps:
                break

    if rank == 0:
        backbone.eval()
        log(f"verification accuracy: {accuracy(lambda x: backbone(x.to(device)), held_out):.2%}")
    dist.barrier()


if __name__ == "__main__":
    main()
    # Only now: if DDP outlives the group, gloo can deadlock as it shuts down.
    dist.destroy_process_group()

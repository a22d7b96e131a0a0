"""Train a face model. Run it again, on any number of ranks, to resume.

torchrun --nproc-per-node 2 examples/train.py examples/faces.yaml --data DIR --output DIR
"""

import argparse
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from faces import Augment, open_faces
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pyshard
from pyshard.models import ImageInput, create_module, load_config


@dataclass
class Config:
    """faces.yaml explains these."""

    backbone: dict[str, Any]
    input_size: list[int]
    jitter: float
    margin: dict[str, Any]
    sample_rate: float
    precision: str
    batch_size: int
    steps: int
    lr: float
    weight_decay: float
    log_every: int
    save_every: int
    keep: int
    workers: int
    seed: int


def log(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


class Meter:
    """Sums stay on the device, so that only a report waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.sums, self.start = torch.zeros(3, device=device), time.monotonic()

    def add(self, losses: torch.Tensor, is_right: torch.Tensor) -> None:
        self.sums += torch.stack([torch.ones_like(losses), losses, is_right]).sum(1)

    def report(self) -> str:
        """Of all ranks' images since the last report."""
        dist.all_reduce(self.sums)
        images, loss, right = self.sums.tolist()
        speed = images / (time.monotonic() - self.start)
        self.sums, self.start = torch.zeros_like(self.sums), time.monotonic()
        return f"loss {loss / images:.3f}, accuracy {right / images:.1%}, {speed:,.0f} images/s"


def train(config: Config, arguments: argparse.Namespace, device: torch.device) -> None:
    seed, steps, dtype = config.seed, config.steps, getattr(torch, config.precision)
    pyshard.seed_all(seed + dist.get_rank())

    image_input = ImageInput(config.input_size)
    faces = open_faces(arguments.data, Augment(image_input, config.jitter))
    sampler = pyshard.ElasticBatchSampler(len(faces), config.batch_size, seed=seed)
    loader = DataLoader(
        faces, batch_sampler=sampler, num_workers=config.workers, pin_memory=device.type != "cpu"
    )
    backbone = DistributedDataParallel(create_module(config.backbone).to(device))
    head = pyshard.PartialFC(
        config.backbone["params"]["embedding_size"],
        faces.num_classes,
        margin=pyshard.ArcFace(**config.margin),
        sample_rate=config.sample_rate,
        seed=seed,
        device=device,
    )
    parameters = [*backbone.parameters(), *head.parameters()]
    optimizer = pyshard.optim.SGD(
        parameters, config.lr, momentum=0.9, weight_decay=config.weight_decay
    )
    scaler = torch.amp.GradScaler(device.type, growth_interval=100, enabled=dtype == torch.float16)
    weights = {"backbone": backbone, "head": head}
    state = weights | {"optimizer": optimizer, "scaler": scaler, "sampler": sampler}
    state["input"] = image_input  # For `pyshard evaluate` and `pyshard export`.

    with pyshard.Checkpointer(arguments.output, keep=config.keep) as checkpointer:
        step = 0
        if saved := checkpointer.load(state):
            step = saved["global_step"]
            optimizer.param_groups[0]["weight_decay"] = config.weight_decay  # Not the saved one.
            log(f"resumed at step {step} on {dist.get_world_size()} ranks")
        elif arguments.init:
            pyshard.load_training_state(arguments.init, weights)

        meter = Meter(device)
        while step < steps:
            for batch in loader:
                images, labels = (each.to(device, non_blocking=True) for each in batch)
                with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                    found = head(backbone(images), labels, details=True)
                scaler.scale(found.loss).backward()
                scaler.unscale_(optimizer)
                pyshard.optim.clip_grad_norm_(backbone.parameters(), 5)
                optimizer.param_groups[0]["lr"] = config.lr * (1 - step / steps)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                meter.add(found.losses, found.predictions == labels)

                step += 1
                is_last = checkpointer.should_stop() or step == steps
                if step % config.log_every == 0 or is_last:
                    log(f"step {step}: {meter.report()}")
                if step % config.save_every == 0 or is_last:
                    checkpointer.save(step, state | {"global_step": step, "epoch": sampler.epoch})
                if is_last:
                    return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("--data", type=Path, required=True, help=".rec, or a folder per person")
    parser.add_argument("--output", required=True, help="a folder or URL for the checkpoints")
    parser.add_argument("--init", help="fine-tune this checkpoint's backbone and head")
    arguments = parser.parse_args()
    try:
        config = Config(**load_config(arguments.config))
    except (TypeError, pyshard.PyshardError) as error:
        parser.error(f"{arguments.config}: {error}")
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, also for one process.")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(config, arguments, device)
    # Only now: if DDP outlives the group, gloo can deadlock as it shuts down.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

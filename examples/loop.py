"""A plain training loop to copy. pyshard/trainer, which `pyshard train` runs, is the full version.

torchrun --nproc-per-node 2 examples/loop.py DATA OUTPUT STEPS
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import pyshard
from pyshard.data import RecordDataset
from pyshard.models import ImageInput, create_module


def train(data: str, output: str, steps: int, device: torch.device) -> None:
    image_input = ImageInput([3, 112, 112])
    faces = RecordDataset(data, transform=image_input.prepare)
    sampler = pyshard.ElasticBatchSampler(len(faces), global_batch_size=8)
    backbone = DistributedDataParallel(create_module({"name": "mbf"}).to(device))
    head = pyshard.PartialFC(512, faces.num_classes, sample_rate=0.5, device=device)
    optimizer = pyshard.optim.SGD([*backbone.parameters(), *head.parameters()], 0.1, momentum=0.9)
    state = {"backbone": backbone, "head": head, "optimizer": optimizer, "sampler": sampler}

    with pyshard.Checkpointer(output) as checkpointer:
        step = (checkpointer.load(state) or {"global_step": 0})["global_step"]
        while step < steps:
            for images, labels in DataLoader(faces, batch_sampler=sampler):
                head(backbone(images.to(device)), labels).backward()
                pyshard.optim.clip_grad_norm_(backbone.parameters(), 5)
                optimizer.step()
                optimizer.zero_grad()
                step += 1
                is_last = checkpointer.should_stop() or step == steps
                if step % 1000 == 0 or is_last:
                    checkpointer.save(step, state | {"global_step": step, "input": image_input})
                if is_last:
                    return


if __name__ == "__main__":
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]), device)
    dist.destroy_process_group()

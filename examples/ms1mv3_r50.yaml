# The settings of insightface's arcface_torch/configs/ms1mv3_r50.py, for 8 GPUs.
# This has not been trained with pyshard, so no accuracy is claimed for it.
# Unlike insightface, `pyshard train` also runs the backbone's last layer and the head's products in float16.
backbone:
  name: iresnet50
  params: {embedding_size: 512}
input_size: [3, 112, 112]
jitter: 0

margin: {scale: 64, margin: 0.5, straight_through: true}
sample_rate: 1.0

precision: float16
batch_size: 1024                  # In all: 128 on each of 8 GPUs.
steps: 101160                     # 20 epochs of 5,179,510 images.
lr: 0.1                           # It falls evenly to 0.
weight_decay: 5e-4

log_every: 10
save_every: 2000
keep: 3
workers: 2
seed: 2048

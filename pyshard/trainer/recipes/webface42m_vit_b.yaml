# ViT-B on WebFace42M, for 8 GPUs. Its accuracy has not been measured with pyshard.
backbone:
  name: vit_b
  params: {drop_path: 0.05, mask_ratio: 0.1}
margin: {name: cosface, margin: 0.4}
sample_rate: 0.3

precision: float16
checkpoint_activations: true
batch_size: 2048
accumulate: 12
epochs: 40
warmup_epochs: 4
optimizer: adamw
lr: 1e-3
weight_decay: 0.1
save_every: 500

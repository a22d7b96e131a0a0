# iresnet100 on Glint360K, for 8 GPUs. Its accuracy has not been measured with pyshard.
backbone: {name: iresnet100}
margin: {name: cosface, margin: 0.4}

precision: float16
batch_size: 1024
epochs: 20
lr: 0.1
weight_decay: 1e-4

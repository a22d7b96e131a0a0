# iresnet50 on MS1MV3, for 8 GPUs. Its accuracy has not been measured with pyshard.
backbone: {name: iresnet50}
margin: {name: arcface, margin: 0.5, straight_through: true}

precision: float16
batch_size: 1024
epochs: 20
lr: 0.1
weight_decay: 5e-4

# For a few dozen people and a few hundred photographs that are not aligned, on a CPU.
backbone:
  name: mobilefacenet
  params: {embedding_size: 128, width: 0.5, depth: 0.3, input_size: [3, 56, 48]}
input_size: [3, 56, 48]
jitter: 0.12

margin: {name: arcface, scale: 16, margin: 0.3}

batch_size: 48
steps: 500
lr: 0.05

save_every: 50
keep: 1
workers: 0

# For a few dozen people and a few hundred photographs, on a CPU.
backbone:
  name: mobilefacenet
  params: {embedding_size: 128, width: 0.5, depth: 0.3, input_size: [3, 56, 48]}
input_size: [3, 56, 48]

margin: {scale: 16, margin: 0.3}  # With many thousands of people, use 64 and 0.5.
sample_rate: 1.0                  # With millions, 0.1.

batch_size: 48                    # In all, whatever the number of ranks.
steps: 500
lr: 0.05
weight_decay: 5e-4
save_every: 50
held_out: 3                       # Photographs of each person that are kept for verification.
workers: 0
seed: 0

# For a few dozen people and a few hundred photographs, on a CPU.
backbone:
  name: mobilefacenet
  params: {embedding_size: 128, width: 0.5, depth: 0.3, input_size: [3, 56, 48]}
input_size: [3, 56, 48]
jitter: 0.12                      # For photographs that are not aligned.

margin: {scale: 16, margin: 0.3}  # With many thousands of people, use 64 and 0.5.
sample_rate: 1.0                  # With millions, 0.1.

precision: float32                # On a GPU, float16 or bfloat16. Most CPUs are slower in those.
batch_size: 48                    # In all, whatever the number of ranks.
steps: 500
lr: 0.05                          # It falls evenly to 0.
weight_decay: 5e-4

log_every: 50
save_every: 50
keep: 1
workers: 0
seed: 0

# NorGPT-3B's architecture, trained as norgpt-369m-fast. The learning rate and batch size are extrapolated.
extends: norgpt-369m-fast
out: runs/norgpt-3b-fast

architecture:
  layers: 32
  heads: 32
  width: 2688

train:
  batch_size: 256

optimizer:
  lr: 8e-4

checkpoint:
  every: 125

plan:
  gpu: A100-80G
  gpus: 4

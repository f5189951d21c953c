# NorGPT-369M, as in Table 7 of the NorGLM paper. The recipes of its other three models extend this one.
stage: pretrain
data: data/corpus
out: runs/norgpt-369m

architecture:
  family: gpt2
  layers: 24
  heads: 16
  width: 1024
  context: 2048

train:
  tokens: 25e9
  batch_size: 24
  micro_batch: 4

optimizer:
  name: adamw
  lr: 1.5e-4
  weight_decay: 0.01
  clip: 1.0

schedule:
  name: cosine
  warmup_share: 0.01
  final_lr: 1e-5

validation:
  every: 1000

checkpoint:
  every: 5000
  milestone_every: 100000

plan:
  gpu: A100-40G
  gpus: 6

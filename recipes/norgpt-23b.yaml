# NorGPT-23B, as in Table 7 of the NorGLM paper.
extends: norgpt-3b
out: runs/norgpt-23b

architecture:
  layers: 49
  heads: 32
  width: 6144
  tie_embeddings: false  # 23.00B, the nearest to the table's 23.03B. Tied gives 22.61B.

train:
  batch_size: 112

optimizer:
  lr: 9.7e-5

schedule:
  final_lr: 9.7e-6

zero:
  stage: 3
activation_checkpointing: true

checkpoint:
  every: 500
  milestone_every: 25000
export_precision: bf16  # 46 GB, which one A100 can load.

plan:
  gpus: 28

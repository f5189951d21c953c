# NorGPT-23B's architecture, trained as norgpt-3b-fast. The learning rate and batch size are extrapolated.
extends: norgpt-3b-fast
out: runs/norgpt-23b-fast

architecture:
  layers: 49
  width: 6144
  tie_embeddings: false

train:
  batch_size: 448

optimizer:
  lr: 4e-4
  embedding_lr_scale: 10

zero:
  stage: 3
activation_checkpointing: true
export_precision: bf16

plan:
  gpus: 28

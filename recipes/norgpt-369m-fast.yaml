# NorGPT-369M's architecture and data, with settings that reach the same loss sooner. See docs/performance.md.
# The optimizer, schedule and initialisation were selected on small models. The learning rates, momenta and batch size
# are extrapolated to this size.
extends: norgpt-369m
out: runs/norgpt-369m-fast

architecture:
  init: identity

train:
  batch_size: 240           # Muon has a fixed cost per step, which is about 1% at half a million tokens.

optimizer:
  name: muon
  lr: 1.5e-3
  embedding_lr_scale: 2.5   # The embeddings are tied to the output layer, which does not tolerate a higher factor.
  beta2: 0.99
  weight_decay: 0.1

schedule:
  name: wsd
  decay_share: 0.5
  final_lr: 0

zero:
  stage: 1                  # A step has many micro-batches, and stage 2 would reduce the gradients of each.

validation:
  every: 250

checkpoint:
  every: 500
  milestone_every: 10000

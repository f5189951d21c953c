# The recommended model of this size: Qwen3's architecture, trained with Muon. It has NorGPT-369M's data.
stage: pretrain
data: data/corpus
out: runs/norqwen-400m
shuffle: documents          # Each epoch has new sequences.

architecture:
  family: qwen3
  layers: 24
  width: 1024
  heads: 8
  kv_heads: 4
  head_size: 128            # The size at which attention kernels are fastest.
  feed_forward: 2816
  context: 2048
  tie_embeddings: false
  init: identity

train:
  tokens: 25e9
  batch_size: auto          # `norglm plan` prints the derived values.
  micro_batch: 4

optimizer:
  name: muon
  lr: auto
  weight_decay: auto
  embedding_lr_scale: 10
  beta2: 0.99

schedule:
  name: wsd
  warmup_share: 0.01
  decay_share: 0.6

zero:
  stage: 1                  # A step has many micro-batches, and stage 2 would reduce the gradients of each.

validation:
  every: 250
  sequences: 2048           # The same at any batch size, so that runs can be ranked.

checkpoint:
  every: 500
  milestone_every: 10000

plan:
  gpu: H100
  gpus: 4

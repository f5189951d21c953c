# norqwen-400m at a size that trains in about two minutes on two CPU cores, given a vocabulary of 8,192.
extends: norqwen-400m
out: runs/norqwen-tiny

architecture:
  layers: 2
  width: 128
  heads: 2
  kv_heads: null
  head_size: null
  feed_forward: null
  context: 512              # Fits a news summary and the start of its article.

train:
  tokens: 1e6
  micro_batch: 16

optimizer:                  # A few hundred steps need less momentum than a long run.
  beta1: 0.7
  momentum: 0.85
  ns_steps: 3               # With so small a batch, five iterations cost time and gain nothing.

schedule:
  warmup_share: 0.02

validation:
  every: null
  sequences: 64

checkpoint:
  every: 100
  milestone_every: null

plan:
  gpu: cpu
  gpus: 1

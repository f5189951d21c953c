# A GPT-2 that trains in about two minutes on two CPU cores, given a vocabulary of 8,192.
stage: pretrain
data: data/corpus
out: runs/norgpt-tiny

architecture:
  family: gpt2
  layers: 2
  heads: 4
  width: 128
  context: 512        # Fits a news summary and the start of its article.

train:
  steps: 250
  batch_size: 8
  micro_batch: 8

optimizer:
  name: muon
  lr: 6e-3

schedule:
  name: wsd
  warmup_share: 0.02
  decay_share: 0.6

checkpoint:
  every: 100

# norqwen-400m at NorGPT-3B's size.
extends: norqwen-400m
out: runs/norqwen-3b

architecture:
  layers: 28
  width: 3072
  heads: 24
  kv_heads: 8
  feed_forward: 7680

checkpoint:
  every: 125

plan:
  gpus: 8

# Turns raw text into token shards. Set input= to a file, a directory, a glob or a list of them.
stage: prepare
out: data/corpus
tokenizer:
  vocab_size: 64000

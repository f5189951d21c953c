"""The `prepare` stage, which turns raw text into documents, a tokenizer and token shards."""

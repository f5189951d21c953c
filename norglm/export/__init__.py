"""Exports models, adapters and checkpoints as Hugging Face directories or GGUF files, and publishes them."""

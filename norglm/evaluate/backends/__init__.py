"""Model backends: a local Hugging Face model, or a model behind an OpenAI-compatible endpoint."""

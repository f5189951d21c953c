"""Supervised fine-tuning for generation or classification, with LoRA, QLoRA or all weights. Start at `stage.py`."""

"""The run directory and its contents: lock, metrics log, lineage, model card and stop requests. No torch import."""

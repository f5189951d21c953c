"""The training loop that all stages share, with its DeepSpeed engine, optimizer, checkpoints and TRL losses."""

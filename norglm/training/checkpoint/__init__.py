"""Checkpoint format, paths and saving."""

"""Runs every stage on a small synthetic sample."""

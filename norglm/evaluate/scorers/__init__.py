"""Metrics that need a model."""

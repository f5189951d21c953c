"""Trains, loads and converts tokenizers, and encodes documents in bulk."""

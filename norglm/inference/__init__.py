"""Runs trained models: generation, log-likelihoods, classification, embeddings and translation."""

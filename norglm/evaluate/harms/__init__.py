"""The `evaluate harms` stage: CrowS-Pairs, HONEST, and toxicity by a local classifier."""

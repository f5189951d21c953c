"""The `evaluate nlebench` stage."""

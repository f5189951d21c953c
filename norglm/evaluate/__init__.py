"""Evaluation: the `nlebench` and `harms` suites, over shared model backends and scorers."""

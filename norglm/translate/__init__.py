"""The `translate` stage, and the analysis of human ratings of translations."""

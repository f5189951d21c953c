"""Pure functions that compute metrics and confidence intervals from model outputs."""

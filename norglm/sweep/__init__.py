"""`norglm sweep`: trains every combination of a grid of settings, and ranks the runs."""

"""Direct preference optimization (DPO) on a dataset of preference pairs."""

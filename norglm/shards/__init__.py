"""The on-disk token format, and the order in which training samples are read from it."""

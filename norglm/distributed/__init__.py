"""The process group, the device of each process, and the lifecycle of a run across all processes."""

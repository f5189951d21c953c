"""Runs the tasks of a step on a local process pool, a Slurm job array or Ray.

The command's `TaskExecutor` writes the tasks to a directory as a `JobArray`, and passes the directory to the driver
process. The driver starts a `worker` for each array index, and the workers report through marker files.
"""

"""Slurm job scripts and commands."""

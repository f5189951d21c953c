# LUMI-G, from https://docs.lumi-supercomputer.eu as of December 2026.
# The container is one of LUMI AI Factory's, with norglm installed: see docs/installing.md.
partition: standard-g  # Whole nodes, for at most 2 days.
time: 24:00:00
gpus_per_node: 8  # Four MI250X modules of two dies each.
gpu: MI250X
cores_per_process: 7  # Jobs get 56 of the 64 cores.
memory: 480G
# For each die, the seven cores that it is attached to. On part of a node, set this to none.
cpu_bind: mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000,0xfe000000,0xfe,0xfe00,0xfe00000000,0xfe0000000000

# The module binds the file systems. The image sets RCCL's variables, and `run` executes its entry point.
modules: [Local-LAIF, lumi-aif-singularity-bindings]
command_prefix: singularity run {container}
environment:
  PYTHONNOUSERSITE: 1  # Packages in ~/.local were not built for the image.

grid_intensity: 57.47
grid_source: Finland's generation, from CodeCarbon 3.3.3
grid_year: 2025

prepare:
  partition: small
  max_array_size: 200  # A user may have 220 jobs in this partition.

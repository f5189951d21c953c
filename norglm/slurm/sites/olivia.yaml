# Sigma2's Olivia, from https://documentation.sigma2.no as of December 2026.
# The container must be built for Arm, with norglm installed: see docs/installing.md.
partition: accel  # At most 32 GPUs and 7 days per job.
time: 24:00:00
gpus_per_node: 4
gpu: GH200
cores_per_process: 16  # Each superchip has 72, but cores and memory are billed.
memory: 400G

# NCCL reaches the Slingshot network through the host's plugin and libfabric.
modules:
  - NRIS/GPU
  - aws-ofi-nccl/1.19.1-GCCcore-14.3.0-CUDA-13.0.0
  - libfabric/2.3.1-GCCcore-14.3.0-CUDA-13.0.0
command_prefix: >-
  apptainer exec --nv --bind /cluster --bind /usr/lib64
  --bind ${EBROOTAWSMINOFIMINNCCL}/lib:/opt/aws-ofi-nccl/lib
  --bind ${EBROOTLIBFABRIC}/lib:/opt/libfabric/lib
  {container}
  bash -c 'LD_LIBRARY_PATH=/opt/aws-ofi-nccl/lib:/opt/libfabric/lib:/usr/lib64:$LD_LIBRARY_PATH exec "$@"' bash

environment:
  PYTHONNOUSERSITE: 1  # Packages in ~/.local were built for the x86 login nodes.
  NCCL_PROTO: ^LL128  # The protocol in which data is corrupted. It is faster only for messages below 8 MB.
  # HPE's settings. Without them, transfers of 2 MiB and more can be corrupted silently.
  FI_CXI_DEFAULT_CQ_SIZE: 131072
  FI_CXI_DEFAULT_TX_SIZE: 2048
  FI_CXI_DISABLE_HOST_REGISTER: 1
  FI_CXI_RDZV_EAGER_SIZE: 0
  FI_CXI_RDZV_GET_MIN: 0
  FI_CXI_RDZV_PROTO: alt_read
  FI_CXI_RDZV_THRESHOLD: 0
  FI_CXI_RX_MATCH_MODE: hybrid
  FI_MR_CACHE_MONITOR: userfaultfd
  HSA_FORCE_FINE_GRAIN_PCIE: 1
  NCCL_CROSS_NIC: 1
  NCCL_NET_GDR_LEVEL: PHB
  NCCL_SOCKET_IFNAME: hsn0,hsn1,hsn2,hsn3

# The CPU nodes are x86, so `prepare` needs an x86 image.
prepare:
  partition: small
  modules: []
  command_prefix: apptainer exec --bind /cluster {container}

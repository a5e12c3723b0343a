#!/usr/bin/env bash
# Installs nvcc in the manylinux image that builds the wheels. CUDA 12 runs on more drivers than 13.
set -euo pipefail
dnf config-manager --add-repo \
  https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
dnf install -y cuda-nvcc-12-8 cuda-cudart-devel-12-8

#!/usr/bin/env bash
# Runs a command on null GPUs. Its `python` has a CUDA build of torch, in an environment of its own.
#
#   [NULL_GPUS=1] [TORCH_VERSION=2.11.0] bash tests/null_gpu/run.sh COMMAND...
set -euo pipefail

# shellcheck source=scripts/environment.sh
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../../scripts/environment.sh"
use_python --torch "${TORCH_VERSION:-oldest}" rehearsal
device=$("$python" "$root/tests/null_gpu/build.py")

# By name, since LD_PRELOAD cannot hold a path with a space.
export LD_PRELOAD=libcuda.so.1 LD_LIBRARY_PATH=$device TRITON_LIBCUDA_PATH=$device
export PATH=$device:${python%/*}:$PATH
# What an autotuner has chosen here must never reach a real GPU.
export TORCHINDUCTOR_CACHE_DIR=${device%/*}/inductor TRITON_CACHE_DIR=${device%/*}/triton
# There is no null cuDNN.
export TORCH_CUDNN_SDPA_DEPRIORITIZED=1
unset CUDA_VISIBLE_DEVICES
exec "$@"

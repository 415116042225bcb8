#!/usr/bin/env bash
# Runs a job's CUDA path on a null GPU, on any Linux machine. It shows no values and no speed.
#
#   [NNODE=1] [NGPU=1] bash scripts/rehearse.sh [--job.config_file x.toml] [--section.key value]
set -euo pipefail

tests=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../tests
exec bash "$tests/null_gpu/run.sh" python -P -m tests.null_gpu.rehearse "$@"

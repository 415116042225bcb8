#!/usr/bin/env bash
# Sets up if needed, checks the config, launches the ranks, trains and exports.
#
#   [NNODE=1] [NGPU=8] [LOG_RANK=0] bash train.sh [--job.config_file x.toml] [--section.key value]
set -euo pipefail

# shellcheck source=scripts/environment.sh
source "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/scripts/environment.sh"
# shellcheck disable=SC2119  # no extras
use_python

# exec, so that a signal to this script reaches the launcher. -P keeps the working directory's
# modules from replacing flame's.
exec "$python" -P -m flame train "$@"

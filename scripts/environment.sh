# shellcheck shell=bash
# Sourced by train.sh, test.sh and .ci/run.

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

# use_python [ARGUMENT...]: sets $python to the Python that setup_env.py finds or makes for those
# arguments, and puts this checkout and those in 3rdparty/ ahead of installed packages.
use_python() {
    local candidate found='' checkout paths=$root
    local if_recent='import sys; sys.stdout.write(sys.executable * (sys.version_info >= (3, 11)))'
    for candidate in python python3 "$root/.venv/bin/python" python3.{11..14}; do
        found=$("$candidate" -c "$if_recent" 2>/dev/null) || found=''
        [[ -z $found ]] || break
    done
    if [[ -z $found ]]; then
        echo 'error: flame needs Python 3.11 or later. Install it, or activate one.' >&2
        exit 1
    fi
    # shellcheck disable=SC2034  # for the caller
    python=$("$found" "$root/scripts/setup_env.py" "$@") || exit 1
    for checkout in "$root"/3rdparty/*/; do
        [[ ! -d ${checkout}src ]] || checkout+=src
        [[ ! -d $checkout ]] || paths+=":${checkout%/}"
    done
    export PYTHONPATH=$paths${PYTHONPATH:+:$PYTHONPATH}
}

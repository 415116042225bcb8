"""The script that a SLURM job runs: it starts a launcher on each node, and requeues the job."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from flame.config.launch import SlurmConfig
from flame.errors import EXIT_STOPPED, UserError
from flame.launch.attempt import STOP_FILE_VARIABLE
from flame.launch.launcher import RETRY_FILE_VARIABLE
from flame.launch.sbatch import Options

_BODY = """\
echo "$(date '+%F %T') SLURM job $SLURM_JOB_ID, start $((${{SLURM_RESTART_COUNT:-0}} + 1))"

# SLURM's warning becomes a file, which the launchers find even if they start after it came.
export {stop_file}={run_folder}/.stop-$SLURM_JOB_ID
export {retry_file}={run_folder}/.retry-$SLURM_JOB_ID
rm -f "${stop_file}" "${retry_file}"
trap 'touch "${stop_file}"' USR1 TERM

unset MASTER_ADDR MASTER_PORT NODE_RANK
cd {directory} || exit 1
python_before_setup=$(command -v python)
trap 'echo "error: a line of slurm.setup failed, so the job ends." >&2' ERR
set -e
{setup}
set +e
trap - ERR
cd {directory} || exit 1

# The Python that the set-up lines activated, or else the one that submitted the job.
python=$(command -v python)
[[ $python != "$python_before_setup" ]] || python={python}
export PYTHONPATH={code}${{PYTHONPATH:+:$PYTHONPATH}}
export NNODE={nodes} NGPU={ranks}
address=$(scontrol show node "$SLURMD_NODENAME" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
free_port='import socket; print(socket.create_server(("", 0)).getsockname()[1])'
export MASTER_ADDR=${{MASTER_ADDR:-${{address:-$(hostname)}}}}
export MASTER_PORT=${{MASTER_PORT:-$("$python" -c "$free_port")}}

# When one task ends, --wait ends the rest. --kill-on-bad-exit=1 would take status {stopped} for a
# failure, and replace it with the status of the tasks that it killed.
srun --export=ALL --ntasks-per-node=1 --cpus-per-task={cpus} --kill-on-bad-exit=0 --wait=30 \\
    "$python" -P -m flame train {flags} &
tasks=$!
# A trapped signal interrupts wait.
while kill -0 "$tasks" 2>/dev/null; do wait "$tasks"; done
wait "$tasks"
status=$?
"""

_REQUEUE = """\
# The launchers make the file after a lost node or an outage. A task that was killed has a status
# of 128 plus the signal, and 253 means that memory ran out.
failures={run_folder}/logs/requeues-$SLURM_JOB_ID
reason=
if ((status == {stopped})); then
    reason="The run is saved but not done"
elif [[ -e ${retry_file} ]] || ((status > 128 && status < 253)); then
    date '+%F %T' >>"$failures"
    count=$(($(wc -l <"$failures")))
    if ((0 < count && count <= {most})); then
        reason="A node or a server has failed (time $count of {most})"
    else
        echo "error: failures have used up slurm.max_requeues, so the job ends." >&2
    fi
fi
# A job that has been cancelled is COMPLETING by now, and must not come back.
state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)
if [[ $reason && $state != COMPLETING && $state != CANCELLED ]]; then
    echo "$reason, so the job is queued again."
    for _ in 1 2 3 4 5; do scontrol requeue "$SLURM_JOB_ID" && break; sleep 10; done
fi
"""

_END = """\
rm -f "${stop_file}" "${retry_file}"
exit "$status"
"""


def _directive(name: str, value: str) -> str:
    """sbatch splits a directive itself. It expands nothing, but reads quotes, # and backslashes."""
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    separator = "=" if name.startswith("--") else " "
    return f"#SBATCH {name}{value and separator}{value}\n"


def render_script(
    slurm: SlurmConfig,
    options: Options,
    *,
    run_folder: Path,
    code: Path,
    ranks: int,
    flags: dict[str, str],
    flags_from_variables: dict[str, str],
) -> str:
    """A script that runs `flame train` from the folder `code`, with `ranks` ranks on each node."""
    if os.pathsep in str(code):
        raise UserError(
            f"Python cannot import the snapshot from {run_folder}, because that path has a "
            f"{os.pathsep!r}. Choose another job.dump_folder."
        )
    words = [shlex.quote(f"--{key}={value}") for key, value in flags.items()]
    words += [f'"--{key}=${{{name}:?}}"' for key, name in flags_from_variables.items()]
    header = "".join(_directive(name, value) for name, value in options)
    body = (_BODY + _REQUEUE * slurm.requeue + _END).format(
        stop_file=STOP_FILE_VARIABLE,
        retry_file=RETRY_FILE_VARIABLE,
        run_folder=shlex.quote(str(run_folder)),
        directory=shlex.quote(os.getcwd()),
        setup="\n".join(slurm.setup).replace("\r\n", "\n") or "# slurm.setup is empty",
        python=shlex.quote(sys.executable),
        code=shlex.quote(str(code)),
        nodes=slurm.nodes,
        ranks=ranks,
        cpus=dict(options)["--cpus-per-task"],
        flags=" \\\n    ".join(words),
        stopped=EXIT_STOPPED,
        most=slurm.max_requeues,
    )
    script = f"#!/bin/bash\n{header}\n{body}"
    # Better found now than after a day in the queue.
    syntax = subprocess.run(["bash", "-n"], input=script, capture_output=True, text=True)
    if syntax.returncode:
        problem = re.sub(r"bash: line \d+: ", "", syntax.stderr.strip())
        raise UserError(f"slurm.setup is not valid bash: {problem}. Correct it.")
    return script

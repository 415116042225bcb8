"""The sbatch script of a job, and handing it to SLURM."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from flame.config.launch import SlurmConfig
from flame.errors import EXIT_STOPPED, FlameError, UserError
from flame.launch.attempt import STOP_FILE_VARIABLE

CPUS_PER_GPU = 4
USUAL_WARNING_SECONDS = 300

# Directives that the script depends on, and the key that sets each.
_OWN_DIRECTIVES = {
    "--nodes": "slurm.nodes",
    "-N": "slurm.nodes",
    "--ntasks": "slurm.nodes",
    "-n": "slurm.nodes",
    "--ntasks-per-node": "slurm.gpus_per_node",
    "--gpus-per-node": "slurm.gpus_per_node",
    "--cpus-per-task": "slurm.cpus_per_node",
    "-c": "slurm.cpus_per_node",
    "--time": "slurm.time",
    "-t": "slurm.time",
    "--signal": "slurm.signal_seconds",
    "--requeue": "slurm.requeue",
    "--no-requeue": "slurm.requeue",
}

_BODY = """\
echo "$(date '+%F %T') SLURM job $SLURM_JOB_ID, start $((${{SLURM_RESTART_COUNT:-0}} + 1))"

# SLURM's warning becomes a file, which the launchers find even if they start after it came.
export {stop_file}={run_folder}/.stop-$SLURM_JOB_ID
rm -f "${stop_file}"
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
rm -f "${stop_file}"
{requeue}exit "$status"
"""

_REQUEUE = """\
# A job that has been cancelled is COMPLETING by now, and must not come back.
state=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)
if [[ $status == {stopped} && $state != COMPLETING && $state != CANCELLED ]]; then
    echo "The run is saved but not done, so the job is queued again."
    for _ in 1 2 3 4 5; do scontrol requeue "$SLURM_JOB_ID" && break; sleep 10; done
fi
"""


def log_path(run_folder: Path) -> Path:
    return run_folder / "logs" / "slurm.log"


def _one_line(key: str, text: str) -> str:
    if not text.isprintable():
        raise UserError(
            f"{key} holds a line break or control character, which an sbatch directive cannot "
            f"carry: {text!r}. Remove it."
        )
    return text


def _quoted(key: str, text: str) -> str:
    """sbatch splits a directive itself. It expands nothing, but reads quotes, # and backslashes."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", _one_line(key, text)) + '"'


def _extra_directive(entry: str) -> str:
    text = _one_line("slurm.extra", entry.strip().removeprefix("#SBATCH").strip())
    match = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:(?:=| +)(.*))?|(-[A-Za-z]) *(.*)", text)
    if match is None:
        raise UserError(
            f"slurm.extra has {entry!r}, which is no directive. Write one an entry, as --qos=high."
        )
    name, value = (f"--{match[1]}", match[2]) if match[1] else (match[3], match[4])
    if name in _OWN_DIRECTIVES:
        raise UserError(f"slurm.extra sets {name}. Use {_OWN_DIRECTIVES[name]} instead.")
    if not value:
        return name
    if len(value) > 1 and value[0] == value[-1] and value[0] in "\"'":
        value = value[1:-1]
    return f"{name}{'=' if match[1] else ' '}{_quoted('slurm.extra', value)}"


def _warning_seconds(slurm: SlurmConfig) -> int:
    allocation = slurm.time_seconds()
    if slurm.signal_seconds is None:
        # SLURM rounds an allocation up to whole minutes.
        quarter = max(allocation, 60) // 4 if allocation else USUAL_WARNING_SECONDS
        return min(USUAL_WARNING_SECONDS, quarter)
    if allocation and slurm.signal_seconds >= allocation:
        raise UserError(
            f"slurm.signal_seconds is {slurm.signal_seconds}, so a job of slurm.time {slurm.time} "
            "would stop as soon as it starts. Lower the one or raise the other."
        )
    return slurm.signal_seconds


def _cpus(slurm: SlurmConfig, ranks: int) -> int:
    return slurm.cpus_per_node or CPUS_PER_GPU * slurm.gpus_per_node or ranks


def _directives(slurm: SlurmConfig, run_folder: Path, ranks: int) -> list[str]:
    # In a file name SLURM reads % as a pattern, unless the name has a backslash, which it drops.
    log = str(log_path(run_folder))
    log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    directives = [
        f"--job-name={_quoted('job.dump_folder', run_folder.name)}",
        f"--nodes={slurm.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={_cpus(slurm, ranks)}",
        f"--output={_quoted('job.dump_folder', log)}",
        "--open-mode=append",
        f"--signal=B:USR1@{_warning_seconds(slurm)}",
        "--requeue" if slurm.requeue else "--no-requeue",
    ]
    if slurm.gpus_per_node:
        directives.append(f"--gpus-per-node={slurm.gpus_per_node}")
    for name in ("partition", "account", "time"):
        if value := getattr(slurm, name):
            directives.append(f"--{name}={_quoted(f'slurm.{name}', value.strip())}")
    return directives + [_extra_directive(entry) for entry in slurm.extra if entry.strip()]


def render_script(
    slurm: SlurmConfig,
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
    header = "".join(f"#SBATCH {line}\n" for line in _directives(slurm, run_folder, ranks))
    body = _BODY.format(
        stop_file=STOP_FILE_VARIABLE,
        run_folder=shlex.quote(str(run_folder)),
        directory=shlex.quote(os.getcwd()),
        setup="\n".join(slurm.setup).replace("\r\n", "\n") or "# slurm.setup is empty",
        python=shlex.quote(sys.executable),
        code=shlex.quote(str(code)),
        nodes=slurm.nodes,
        ranks=ranks,
        cpus=_cpus(slurm, ranks),
        flags=" \\\n    ".join(words),
        stopped=EXIT_STOPPED,
        requeue=_REQUEUE.format(stopped=EXIT_STOPPED) if slurm.requeue else "",
    )
    script = f"#!/bin/bash\n{header}\n{body}"
    # Better found now than after a day in the queue.
    syntax = subprocess.run(["bash", "-n"], input=script, capture_output=True, text=True)
    if syntax.returncode:
        problem = re.sub(r"bash: line \d+: ", "", syntax.stderr.strip())
        raise UserError(f"slurm.setup is not valid bash: {problem}. Correct it.")
    return script


def sbatch(script: str, variables: dict[str, str]) -> str:
    """Submit a script with this process's environment and `variables`. Returns the job's id."""
    done = subprocess.run(
        ["sbatch", "--parsable"],
        input=script,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode == 0 and done.stdout.strip():
        sys.stderr.write(done.stderr)
        return done.stdout.strip().splitlines()[-1].partition(";")[0]
    said = done.stderr.strip()
    if re.search(r"Unable to contact|timed out|configuration source", said):
        raise FlameError(f"sbatch could not reach SLURM:\n{said}")
    raise UserError(f"SLURM refused the job:\n{said}\nCorrect the [slurm] settings.")

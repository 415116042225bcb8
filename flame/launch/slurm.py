"""Talking to SLURM: sbatch's options from `[slurm]`, the job's script, and the queue.

The script starts a launcher on each node, and requeues the job until its run is done.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from flame.config.launch import SlurmConfig
from flame.errors import EXIT_STOPPED, FlameError, UserError
from flame.launch.attempt import STOP_FILE_VARIABLE
from flame.launch.launcher import RETRY_FILE_VARIABLE

# Each is a name such as --qos or -C, and a value that may be empty.
Options = list[tuple[str, str]]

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
_GRES_GPUS = re.compile(r"(?:^|,)(?:gres[:/])?gpu(?::[\w.+-]+?)??(?::([0-9]+))?(?=,|$)")
# What says which cluster to talk to, and as whom.
_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")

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
export MASTER_ADDR=${{MASTER_ADDR:-${{address:-$(hostname)}}}}
# The port where the nodes meet is kept until this script ends, so no other program takes it first.
if ((NNODE > 1)) && [[ ! ${{MASTER_PORT:-}} ]]; then
    coproc port_holder {{ "$python" -P -m flame.launch.ports; }}
    read -r MASTER_PORT <&"${{port_holder[0]}}"
    export MASTER_PORT
fi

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


def log_path(run_folder: Path) -> Path:
    return run_folder / "logs" / "slurm.log"


def _one_line(key: str, text: str) -> str:
    if not text.isprintable():
        raise UserError(
            f"{key} holds a line break or control character, which an sbatch directive cannot "
            f"carry: {text!r}. Remove it."
        )
    return text


def _extra_option(entry: str) -> tuple[str, str]:
    """An entry of slurm.extra as a name and a value."""
    text = _one_line("slurm.extra", entry.strip().removeprefix("#SBATCH").strip())
    match = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:(?:=| +)(.*))?|(-[A-Za-z]) *(.*)", text)
    if match is None:
        raise UserError(
            f"slurm.extra has {entry!r}, which is no directive. Write one an entry, as --qos=high."
        )
    name, value = (f"--{match[1]}", match[2] or "") if match[1] else (match[3], match[4])
    if name in _OWN_DIRECTIVES:
        raise UserError(f"slurm.extra sets {name}. Use {_OWN_DIRECTIVES[name]} instead.")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return name, value[1:-1] if is_quoted else value


def _extra_options(slurm: SlurmConfig) -> Options:
    return [_extra_option(entry) for entry in slurm.extra if entry.strip()]


def _gres_gpus(options: Options) -> int:
    """The GPUs that --gres asks for, as in gpu:h100:8,nvme:1. SLURM takes the last --gres."""
    return sum(int(count or 1) for count in _GRES_GPUS.findall(dict(options).get("--gres", "")))


def gpus_per_node(slurm: SlurmConfig) -> int:
    """The GPUs on each node, from slurm.gpus_per_node or from a --gres in slurm.extra."""
    as_gres = _gres_gpus(_extra_options(slurm))
    if as_gres and slurm.gpus() and str(slurm.gpus_per_node) != str(as_gres):
        raise UserError(
            f"slurm.gpus_per_node is {slurm.gpus_per_node}, and slurm.extra asks for {as_gres} "
            "GPUs with --gres. SLURM takes only one of the two, so remove the other."
        )
    return as_gres or slurm.gpus()


def _warning_seconds(slurm: SlurmConfig) -> int:
    """How long before the allocation ends SLURM is to signal the job."""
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


def options_of(slurm: SlurmConfig, run_folder: Path, ranks: int) -> Options:
    """All of sbatch's options for a job with `ranks` ranks on each node."""
    # In a file name SLURM reads % as a pattern, unless the name has a backslash, which it drops.
    log = _one_line("job.dump_folder", str(log_path(run_folder)))
    log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
    cpus = slurm.cpus_per_node or CPUS_PER_GPU * gpus_per_node(slurm) or ranks
    options = [
        ("--job-name", run_folder.name),
        ("--nodes", str(slurm.nodes)),
        ("--ntasks-per-node", "1"),
        ("--cpus-per-task", str(cpus)),
        ("--output", log),
        ("--open-mode", "append"),
        ("--signal", f"B:USR1@{_warning_seconds(slurm)}"),
        ("--requeue" if slurm.requeue else "--no-requeue", ""),
    ]
    extra = _extra_options(slurm)
    if slurm.gpus() and not _gres_gpus(extra):
        options.append(("--gpus-per-node", str(slurm.gpus_per_node)))
    for name in ("partition", "account", "time"):
        if value := getattr(slurm, name):
            options.append((f"--{name}", _one_line(f"slurm.{name}", value.strip())))
    return options + extra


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


def _inherited(options: Options) -> dict[str, str]:
    """This process's environment, without what would work against the job's own settings."""
    # sbatch refuses these beside --cpus-per-task, or beside a second request for GPUs.
    rivals = ["SBATCH_CPUS_PER_GPU"]
    if "--gpus-per-node" in dict(options) or _gres_gpus(options):
        rivals += ["SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK"]
        rivals += ["SBATCH_GRES"] * bool(_GRES_GPUS.search(os.environ.get("SBATCH_GRES", "")))
    # In an interactive shell these describe its allocation, and the job's srun would obey them.
    leaking = "SLURM_" if "SLURM_JOB_ID" in os.environ else "SLURM_CPU_BIND"
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CLIENT_VARIABLES or not (name in rivals or name.startswith(leaking))
    }


def submit(script: str, options: Options, variables: dict[str, str]) -> str:
    """Submit a script with this process's environment and `variables`. Returns the job's id."""
    # SBATCH_* variables beat a script's directives, and only the command line beats them.
    words = [f"{name}{'=' * (len(name) > 2)}{value}" if value else name for name, value in options]
    done = subprocess.run(
        ["sbatch", "--parsable", *["--export=ALL"] * bool(variables), *words],
        input=script,
        env=_inherited(options) | variables,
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


def logs_of_queued_jobs() -> set[Path]:
    """The log files of this user's jobs that are waiting or running."""
    command = ["squeue", "--me", "--noheader", "--Format=StdOut:4096"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError("squeue is not on the PATH. Submit from a SLURM login node.") from None
    if done.returncode:
        raise FlameError(f"squeue could not reach SLURM:\n{done.stderr.strip()}")
    return {Path(line.strip().replace("%%", "%")) for line in done.stdout.splitlines()}

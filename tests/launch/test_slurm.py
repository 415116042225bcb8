import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from flame.checkpoint.folder import complete_steps
from flame.cli import submit as submit_command
from flame.errors import UserError
from flame.tools.ladder.table import read_runs
from tests.launch.slurm_cluster import running_slurm
from tests.launch.support import ROOT, began, is_alive, logged_steps, results, wait_until
from tests.support.ranks import free_port, is_taken

AWKWARD = """a $(touch ran) `touch ran` "b" 'c' #d %j"""


@pytest.fixture
def render(job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("NNODE", "NGPU", "LOG_RANK"):
        monkeypatch.delenv(name, raising=False)

    def render(*flags):
        assert submit_command.main([*job, "--job.dry_run", *map(str, flags)]) == 0
        return capsys.readouterr().out

    return render


def test_a_dry_run_prints_the_script_and_writes_nothing(render, tmp_path):
    flags = ["--slurm.nodes=2", "--slurm.gpus_per_node=8", "--slurm.time=1-00:00:00"]
    flags += ["--slurm.partition=gpu", "--slurm.account=lab", "--slurm.requeue=false"]
    flags += ['--slurm.extra=["qos=high", "#SBATCH --exclude a,b", "-C h100", "--exclusive"]']
    script = render(*flags, "--slurm.setup", "module load a,b", "export HF_TOKEN=abcdef")
    directives = set(re.findall(r"^#SBATCH (.*)", script, re.MULTILINE))
    assert directives >= {"--nodes=2", "--gpus-per-node=8", "--cpus-per-task=32", "--no-requeue"}
    assert directives >= {"--partition=gpu", "--account=lab", "--time=1-00:00:00"}
    assert directives >= {"--qos=high", "--exclude=a,b", "-C h100", "--exclusive"}
    assert directives >= {"--signal=B:USR1@300", "--open-mode=append"}
    assert "\nmodule load a,b\n" in script and "NNODE=2 NGPU=8" in script
    assert "scontrol requeue" not in script and "abcdef" not in script
    assert not (tmp_path / "exp").exists()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("gpus", "gres", "asked", "ranks"),
    [
        ("h100:8", None, ["--gpus-per-node=h100:8"], 8),
        ("a100_1g.5gb:2", "nvme:1", ["--gpus-per-node=a100_1g.5gb:2", "--gres=nvme:1"], 2),
        (4, "gpu:4", ["--gres=gpu:4"], 4),
        (0, "nvme:1,gpu:h100:4", ["--gres=nvme:1,gpu:h100:4"], 4),
        (0, "gpu:h100", ["--gres=gpu:h100"], 1),
        (0, "gpumem:8", ["--gres=gpumem:8"], 1),
    ],
)
def test_gpus_are_asked_for_once_and_each_gets_a_rank(render, gpus, gres, asked, ranks):
    script = render("--slurm.gpus_per_node", gpus, *[f"--slurm.extra=--gres={gres}"] * bool(gres))
    assert re.findall(r"^#SBATCH (--g.*)", script, re.MULTILINE) == asked
    assert f"NGPU={ranks}\n" in script


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--slurm.gpus_per_node", "h100"], "a type and a count such as h100:8"),
        (["--slurm.gpus_per_node=-1"], "a type and a count such as h100:8"),
        (["--slurm.gpus_per_node=8", "--slurm.extra=--gres=gpu:4"], "only one of the two"),
        (["--slurm.gpus_per_node=h100:4", "--slurm.extra=--gres=gpu:4"], "only one of the two"),
        (["--slurm.partition", "a\ntouch ran"], "slurm.partition holds a line break"),
        (["--job.dump_folder", "a\ntouch ran"], "job.dump_folder holds a line break"),
        (["--slurm.extra=--qos=a\ntouch ran"], "slurm.extra holds a line break"),
        (["--slurm.extra=--nodes=3"], "Use slurm.nodes"),
        (["--slurm.extra=; ls"], "no directive"),
        (["--slurm.setup", "if true"], "not valid bash"),
        (["--slurm.time", "2h"], "slurm.time"),
        (["--slurm.time", "5", "--slurm.signal_seconds", "300"], "as soon as it starts"),
        (["--slurm.nodes", "3", "--training.tensor_parallel_degree", "2"], "tensor_parallel"),
    ],
)
def test_mistakes_are_refused_before_the_queue(render, flags, words):
    with pytest.raises(UserError, match=words):
        render(*flags)


@pytest.mark.parametrize(
    ("task", "requeues"),
    [
        ("exit 75", [1, 1, 1]),
        ("exit 137", [1, 1, 0]),
        ('touch "$FLAME_RETRY_FILE"; exit 1', [1, 1, 0]),
        *((f"exit {status}", [0]) for status in (0, 1, 2, 253)),
    ],
)
def test_which_ends_lead_to_a_requeue_and_how_often(render, start, run, task, requeues):
    """The script, with functions in the place of SLURM's commands."""
    commands = [f"srun() ({task})", "squeue() { echo RUNNING; }", 'scontrol() { echo "($*)"; }']
    flags = ["--job.dump_folder", run, "--slurm.max_requeues", 2, "--slurm.setup", *commands]
    script = render(*flags)
    (run / "logs").mkdir(parents=True)
    status = int(task.split()[-1])
    outputs = [start("bash", "-c", script, SLURM_JOB_ID=7).expect(status) for _ in requeues]
    assert [output.count("(requeue 7)") for output in outputs] == requeues
    assert ("slurm.max_requeues" in outputs[-1]) == (requeues == [1, 1, 0])
    assert [path.name for path in run.iterdir()] == ["logs"]


def test_the_meeting_port_is_kept_for_the_launchers_until_the_script_ends(render, start, run):
    wait = "while [[ ! -e go ]] && kill -0 $$; do sleep 0.05; done"
    srun = f"srun() (echo port $MASTER_PORT; {wait})"
    commands = ["set -u", srun, "squeue() { :; }", "scontrol() { :; }"]
    script = render("--job.dump_folder", run, "--slurm.nodes=2", "--slurm.setup", *commands)
    job = start("bash", "-c", script, SLURM_JOB_ID=7, SLURMD_NODENAME="n1")
    port = int(job.wait_until(lambda: re.search(r"port (\d+)\n", job.output))[1])
    assert is_taken(port)
    socket.create_server(("", port)).close()
    run.with_name("go").touch()
    job.expect(0)
    wait_until(lambda: not is_taken(port))


def test_a_job_that_cannot_fit_its_gpus_gets_a_warning(render, caplog):
    large = ["--model.config", ROOT / "configs/llama_8B.json", "--slurm.gpus_per_node"]
    render(*large, "h100:8")
    assert "will not fit" not in caplog.text
    render(*large, "h100:1")
    assert re.search(r"needs about 1\d\d GiB on a GPU, so it will not fit in 80 GiB", caplog.text)


@pytest.fixture(scope="module")
def slurm():
    if os.geteuid() != 0 or not shutil.which("slurmctld"):
        reason = "needs root, and the packages slurm-wlm and munge"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with running_slurm() as cluster:
        yield cluster


@pytest.fixture
def submit(slurm, start, job):
    jobs = []

    def submit(run, *flags, status=0, **variables):
        words = [sys.executable, "-m", "flame", "submit", *job, "--job.dump_folder", run.name]
        variables |= {"SLURM_CONF": slurm.config, "OMP_NUM_THREADS": 1}
        output = start(*words, "--slurm.nodes", 2, *flags, **variables).expect(status)
        if status:
            return output
        jobs.append(re.search(r"Submitted batch job (\d+)", output)[1])
        return jobs[-1]

    yield submit
    for submitted in jobs:
        slurm("scancel", submitted)
        slurm.wait_for_end(submitted)


def log_of(run):
    return (run / "logs/slurm.log").read_text()


def wait_for_steps(slurm, job, run, steps):
    def has_stepped():
        return logged_steps(run) >= steps or slurm.field(job, "State") in ("FAILED", "COMPLETED")

    with contextlib.suppress(AssertionError):  # The job's log says more.
        wait_until(has_stepped, pause=0.1)
    assert logged_steps(run) >= steps, log_of(run)


@pytest.mark.slurm
def test_a_job_is_signalled_saves_requeues_and_equals_an_unbroken_run(
    slurm, submit, tmp_path, unbroken
):
    run, checkout = tmp_path / AWKWARD, tmp_path / "checkout"
    shutil.copytree(ROOT / "flame", checkout / "flame")
    # The first allocation sits out SLURM's own warning of its time limit.
    wait = "while [[ ! $SLURM_RESTART_COUNT && ! -e $FLAME_STOP_FILE ]]; do sleep 0.2; done"
    flags = ["--slurm.time", 30, "--slurm.signal_seconds", 1790, "--slurm.setup", wait]
    flags += ["echo set-up ran", f"--slurm.extra={json.dumps(['--hold', f'--comment={AWKWARD}'])}"]
    secret = "http://me:secret-word@127.0.0.1/"
    job = submit(run, *flags, "--job.description", secret, PYTHONPATH=checkout)
    assert slurm.field(job, "Comment") == slurm.field(job, "Name") == AWKWARD
    (checkout / "flame/__init__.py").write_text("raise SystemExit('the checkout has changed')")
    for name in ("my job.toml", "my model.json"):
        (tmp_path / name).unlink()
    slurm("scontrol", "release", job)

    wait_for_steps(slurm, job, run, 1)
    wait_until(lambda: slurm.field(job, "RestartCnt") == "1", pause=0.3)
    first_stop = logged_steps(run)
    assert complete_steps(run / "checkpoint") == [first_stop]
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=600")

    # The second allocation is signalled in the middle of training.
    wait_for_steps(slurm, job, run, first_stop + 2)
    slurm("scancel", "--batch", "--signal=USR1", job)
    assert slurm.wait_for_end(job) == "COMPLETED", log_of(run)
    assert slurm.field(job, "RestartCnt") == "2"
    assert results(run) == unbroken
    assert log_of(run).count("set-up ran") == 3
    assert log_of(run).count("Done.") == 1
    assert not (tmp_path / "ran").exists()
    stored = [*(run / "logs").iterdir(), *(run / "snapshot").glob("*/*.*")]
    assert not [path for path in stored if b"secret-word" in path.read_bytes()]


@pytest.mark.slurm
@pytest.mark.slow
def test_a_sweep_submits_each_run_once_and_ranks_them_later(slurm, start, job, run):
    def sweep():
        words = [sys.executable, "-m", "flame", "sweep", *job, "--job.dump_folder", run.name]
        words += ["--validation.dataset=mock", "--validation.steps=1", "--training.steps=2"]
        words += ["--slurm", "--slurm.extra=--hold", "--vary", "optimizer.lr=0,1e-2"]
        return start(*words, SLURM_CONF=slurm.config, OMP_NUM_THREADS=1).expect(0)

    jobs = re.findall(r"Submitted batch job (\d+)", sweep())
    assert len(jobs) == 2 and "Submitted" not in sweep()
    slurm("scontrol", "release", ",".join(jobs))
    for submitted in jobs:
        slurm.wait_for_end(submitted)
    ranking = sweep()
    assert "Submitted" not in ranking and re.search(r"\n1 +optimizer.lr=1e-2 +\d", ranking)


@pytest.mark.slurm
@pytest.mark.exhaustive
def test_a_ladder_on_two_nodes_has_the_losses_of_one_process(slurm, start, job, tmp_path):
    def ladder(folder, *flags):
        words = [sys.executable, "-m", "flame", "ladder", *job, "--job.dump_folder", folder, *flags]
        words += ['--model.overrides={"hidden_size": 64, "num_attention_heads": 4}']
        words += ["--validation.dataset=mock", "--validation.tokens=256", "--optimizer.lr=3e-2"]
        words += ["--training.batch_size=1", "--training.global_batch_size=2", "--flops=2e10"]
        return start(*words, SLURM_CONF=slurm.config, OMP_NUM_THREADS=1).expect(0)

    while jobs := re.findall(
        r"Submitted batch job (\d+)", ladder("two", "--slurm", "--slurm.nodes=2")
    ):
        ends = {(slurm.wait_for_end(each), slurm.field(each, "NumNodes")) for each in jobs}
        assert ends == {("COMPLETED", "2")}
    ladder("one")
    two, one = (read_runs(tmp_path / name / "ladder.csv") for name in ("two", "one"))
    assert [*two.tokens] == [*one.tokens] and two.losses == pytest.approx(one.losses, rel=1e-3)


def launchers_of(run):
    processes = psutil.process_iter(["cmdline", "name"])
    own = [p for p in processes if any(str(run) in word for word in p.info["cmdline"] or ())]
    return own, [p for p in own if p.info["cmdline"][1:4] == ["-P", "-m", "flame"]]


@pytest.mark.slurm
def test_a_killed_task_leads_to_a_requeue_and_a_finished_run(slurm, submit, run, unbroken):
    job = submit(run, "--checkpoint.interval", 10)
    wait_for_steps(slurm, job, run, 12)
    processes, launchers = launchers_of(run)
    next(each for each in launchers if each.environ()["SLURMD_NODENAME"] == "n1").kill()
    assert slurm.wait_for_end(job) == "COMPLETED", log_of(run)
    assert slurm.field(job, "RestartCnt") == "1"
    assert "Lost contact with the launcher" in log_of(run) and "Resuming from" in log_of(run)
    assert results(run) == unbroken
    assert not [process for process in processes if is_alive(process.pid)]


@pytest.mark.slurm
def test_the_submitting_shell_does_not_overrule_the_settings(slurm, submit, run):
    shell = {"SBATCH_TIMELIMIT": 5, "SBATCH_NO_REQUEUE": 1, "SBATCH_CPUS_PER_GPU": 2}
    shell |= {"SBATCH_OUTPUT": run.with_name("elsewhere"), "SBATCH_JOB_NAME": "other"}
    # What `srun --pty bash` leaves in its shell, and a default that [slurm] says nothing about.
    shell |= {"SLURM_JOB_ID": 999, "SLURM_CPU_BIND": "quiet,mask_cpu:0x100", "SLURM_GPUS": 1}
    shell |= {"SBATCH_ACCOUNT": "lab"}
    job = submit(run, "--slurm.time", 30, "--slurm.setup", "env | grep ^SLURM_", "exit", **shell)
    assert slurm.wait_for_end(job) == "COMPLETED"
    fields = [slurm.field(job, name) for name in ("TimeLimit", "Requeue", "Name", "Account")]
    assert fields == ["30:00", "1", run.name, "lab"]
    assert "SLURM_JOB_NAME=" in log_of(run)
    assert not re.search(r"SLURM_CPU_BIND|SLURM_GPUS=", log_of(run))


@pytest.mark.slurm
def test_under_a_users_own_srun_each_task_is_a_node(slurm, start, run):
    words = ["srun", "--nodes=2", "--ntasks-per-node=1", sys.executable, "-m"]
    words += ["tests.launch.stand_in", "--job.dump_folder", run]
    # The nodes' names are not in DNS here.
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_CONF": slurm.config}
    start(*words, PLAYS='[["done"], ["done"]]', NGPU=1, **place).expect(0)
    seen = [each["environment"] for each in began(run)]
    found = [(each["RANK"], each["WORLD_SIZE"], each["SLURMD_NODENAME"]) for each in seen]
    assert found == [("0", "2", "n1"), ("1", "2", "n2")]


@pytest.mark.slurm
def test_a_cancelled_job_saves_and_stays_cancelled(slurm, submit, run):
    job = submit(run, "--training.steps", 10**6, "--checkpoint.interval", 10**6)
    wait_for_steps(slurm, job, run, 2)
    slurm("scancel", job)
    assert slurm.wait_for_end(job) == "CANCELLED"
    assert complete_steps(run / "checkpoint") == [logged_steps(run)], log_of(run)
    assert "queued again" not in log_of(run)


@pytest.mark.slurm
def test_a_failed_setup_line_ends_the_job(slurm, submit, tmp_path):
    run = tmp_path / "back\\slash %j"
    job = submit(run, "--slurm.setup", "false", "touch ran")
    assert slurm.wait_for_end(job) == "FAILED"
    assert "a line of slurm.setup failed" in log_of(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slurm
def test_slurms_refusal_is_passed_on(submit, run):
    assert "nvalid partition" in submit(run, "--slurm.partition", "none such", status=2)
    assert not list((run / "snapshot").iterdir())

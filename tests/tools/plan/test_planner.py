import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from flame.cli import submit
from flame.cli.plan import main
from flame.config.layout import plan_batch, resolve_layout
from flame.config.loading import load_config
from flame.engine.preflight import preflight
from flame.errors import FlameError, UserError
from flame.tools.plan.disk import estimate_disk
from flame.tools.plan.planner import shape_of
from tests.support.jobs import TINY, run_tiny, tiny_job
from tests.support.ranks import run_ranks

JOB = "--job.config_file configs/llama_8B_float8.toml"
MESH = ("rep", "shard", "cp", "tp", "pp", "ep")


@pytest.fixture
def plan(capsys):
    def plan(flags):
        assert main(shlex.split(flags)) == 0
        return capsys.readouterr().out

    return plan


def rows_of(output):
    lines = [line.split()[1:] for line in output.splitlines()]
    header = next(words for words in lines if words[:1] == ["fits"])
    rows = [words for words in lines if words[:1] in (["yes"], ["no"])]
    return [dict(zip([*header, "note"], words, strict=False)) for words in rows]


def mesh_of(row):
    return tuple(int(row[axis].rstrip("ui")) for axis in MESH)


@pytest.mark.parametrize(
    ("flags", "gpus", "memory"),
    [
        (f"{JOB} --training.global_batch_size 96", 12, 24),
        (f"{JOB} --network-gb-s 1", 32, 40),
        ("--job.config_file configs/llama_8B_128k.toml", 16, 80),
        ("--job.config_file configs/moe_30B.toml", 16, 80),
    ],
)
def test_the_output_is_a_recipe_for_the_same_job_on_the_first_rows_layout(
    plan, tmp_path, flags, gpus, memory
):
    output = plan(f"{flags} --gpus {gpus} --memory {memory}")
    assert output.startswith("# Estimates, not measurements")
    (tmp_path / "best.toml").write_text(output)
    best = load_config(["--job.config_file", str(tmp_path / "best.toml")])
    given = load_config(shlex.split(flags.removesuffix("--network-gb-s 1")))
    preflight(best, gpus)
    layout = resolve_layout(best.parallelism, gpus)
    batch = plan_batch(best.training, best.parallelism, layout)
    assert tuple(vars(layout).values()) == mesh_of(rows_of(output)[0])
    assert batch.global_rows == given.training.global_batch_size
    assert (best.model, best.optimizer, best.float8) == (given.model, given.optimizer, given.float8)

    again = rows_of(plan(f"--job.config_file {tmp_path}/best.toml --gpus {gpus} --memory {memory}"))
    assert (again[-1]["note"], again[-1]["peak"]) == ("as", rows_of(output)[0]["peak"])


def test_every_layout_is_listed_once_and_marked_by_its_peak(plan):
    *rows, _ = rows_of(plan(f"{JOB} --gpus 8 --memory 32 --all"))
    # Three factors of 2 can be shared among five axes in 35 ways.
    assert len(rows) == len(set(map(mesh_of, rows))) == 35
    marks = [row["fits"] for row in rows]
    assert marks == sorted(marks, reverse=True) and set(marks) == {"yes", "no"}
    assert all((row["fits"] == "yes") == (float(row["peak"]) <= 0.9 * 32) for row in rows)
    times = [float(row["time"]) for row in rows if row["fits"] == "yes"]
    assert times == sorted(times)
    peaks = [float(row["peak"]) for row in rows if row["fits"] == "yes"]
    assert len(set(times)) < len(times)
    assert list(zip(times, peaks, strict=True)) == sorted(zip(times, peaks, strict=True))


def test_the_duration_follows_from_the_stated_mfu(plan):
    (line,) = [
        text for text in plan(f"{JOB} --gpus 8 --memory 80 --mfu 0.5").splitlines() if "MFU" in text
    ]
    _, speed, days, hours, tokens = (
        float(n.replace(",", "")) for n in re.findall(r"\d[\d,.]*\d", line)
    )
    # 7.505B weights that a token is multiplied by, and 32 layers that see 4,096.5 keys on average.
    flops = 6 * 7_504_658_432 + 12 * 32 * 4096 * 4096.5
    assert speed == pytest.approx(8 * 989e12 * 0.5 / flops, rel=1e-4)
    assert tokens == 50000 * 512 * 8192
    assert (days, hours) == pytest.approx(
        (tokens / speed / 86400, 8 * tokens / speed / 3600), rel=5e-3
    )


def test_an_axis_that_a_model_cannot_have_is_left_out(plan, caplog):
    caplog.set_level("INFO")
    opt = "--model.overrides.model_type opt --model.overrides.hidden_size 256"
    rows = rows_of(plan(f"{JOB} --gpus 8 --memory 80 --all {opt}"))
    assert {row["tp"] for row in rows} == {"1"} and "4" in {row["pp"] for row in rows}
    assert "No layout has tensor parallelism: its fc1" in caplog.text


def test_the_best_layout_answers_to_the_hardware(plan):
    small = rows_of(plan("--job.config_file flame/models/fla.toml --gpus 8 --memory 80"))[0]
    assert (mesh_of(small)[2:5], small["recompute"]) == ((1, 1, 1), "none")
    assert rows_of(plan(f"{JOB} --gpus 8 --memory 24"))[0]["recompute"] != "none"
    slow_network = rows_of(plan(f"{JOB} --gpus 32 --memory 80 --network-gb-s 1"))[0]
    _, shard, context, tensor, *_ = mesh_of(slow_network)
    assert shard * context * tensor <= 8


def test_when_nothing_fits_the_table_is_shown_and_the_command_fails(plan, capsys):
    with pytest.raises(FlameError, match="No layout fits: the smallest needs"):
        plan(f"{JOB} --gpus 2 --memory 8")
    output = capsys.readouterr().out
    assert {row["fits"] for row in rows_of(output)} == {"no"}
    assert "[parallelism]" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 8 --model.overrides.model_type jetmoe", "no estimates for this jetmoe"),
        ("--gpus 8 --lora.rank 8", "no estimates for LoRA"),
        ("--gpus 8 --stage main", "It has no stages"),
        ("--gpus 37", "global_batch_size to 481 or 518"),
    ],
)
def test_a_job_that_cannot_be_planned_is_refused(plan, flags, message):
    with pytest.raises(UserError, match=message):
        plan(f"{JOB} --memory 80 {flags}")


@pytest.mark.parametrize(
    "flags",
    ["--gpus 0 --memory 80", "--gpus 8 --memory nan", "--gpus 9999999 --memory 1", "--gpus 8"],
)
def test_bad_hardware_figures_exit_2(plan, flags):
    with pytest.raises(SystemExit) as caught:
        plan(f"{JOB} {flags}")
    assert caught.value.code == 2


STAGED = """
model.config = "configs/llama_8B.json"
model.tokenizer_path = "bytes"
model.overrides.max_position_embeddings = 131072
training = {dataset = "mock", seq_len = 2048, batch_size = 2}
slurm = {nodes = 2, gpus_per_node = 8}

[[stages]]
name = "warm"
steps = 100

[[stages]]
name = "main"
tokens = 1e9
training.batch_size = 8

[[stages]]
name = "long"
steps = 30
training = {seq_len = 131072, batch_size = 1}

[[stages]]
name = "chat"
steps = 20
training.seq_len = 1024
"""
# On 16 GPUs: the rows and the last step. 3,815 steps of 128 x 2,048 are the first to reach 1e9.
SPANS = [(32, 100), (128, 3915), (16, 3945), (16, 3965)]


@pytest.fixture
def staged(tmp_path):
    def staged(text=STAGED):
        (tmp_path / "job.toml").write_text(text)
        return f"--job.config_file {tmp_path}/job.toml --job.dump_folder {tmp_path}/run"

    return staged


def planned(flags, gpus=16):
    jobs = preflight(load_config(shlex.split(flags)), gpus).jobs
    meshes = [tuple(vars(resolve_layout(job.parallelism, gpus)).values()) for job in jobs]
    return [(job.stage.global_rows, job.stage.end) for job in jobs], meshes, jobs


def test_each_stage_gets_its_layout_and_keeps_its_rows_and_submit_agrees(plan, staged, caplog):
    def too_large(flags):
        caplog.clear()
        assert submit.main([*shlex.split(flags), "--job.dry_run"]) == 0
        return re.findall(r"Stage (\w+) needs about .* will not fit", caplog.text)

    output = plan(f"{staged()} --gpus 16 --memory 80")
    assert planned(staged())[0] == SPANS and "long" in too_large(staged())
    spans, meshes, _ = planned(staged(output))
    assert spans == SPANS and too_large(staged(output)) == []
    assert meshes == [mesh_of(rows_of(part)[0]) for part in output.split("# Stage ")[1:]]
    # The long rows are split, and that must not last into the next stage.
    assert [context > 1 for _, _, context, *_ in meshes] == [False, False, True, False]
    tokens = 100 * 32 * 2048 + 3815 * 128 * 2048 + 30 * 16 * 131072 + 20 * 16 * 1024
    assert f"for {tokens:,} tokens" in output and "tokens = 1000000000" in output


def test_one_stage_is_planned_and_the_others_stay_as_they_were(plan, staged):
    output = plan(f"{staged()} --gpus 16 --memory 80 --stage long")
    assert re.findall(r"# Stage (\w+)", output) == ["long"]
    assert f"for {30 * 16 * 131072:,} tokens" in output
    spans, meshes, jobs = planned(staged(output))
    plain = (1, 16, 1, 1, 1, 1)
    assert (spans, meshes) == (SPANS, [plain, plain, mesh_of(rows_of(output)[0]), plain])
    others = [job for job in jobs if job.stage.name != "long"]
    assert [job.training.batch_size for job in others] == [2, 8, 1]
    assert {job.activation_checkpoint.mode for job in others} == {"none"}
    with pytest.raises(UserError, match="Name one of warm, main, long, chat"):
        plan(f"{staged()} --gpus 16 --memory 80 --stage Long")


def test_a_stage_that_fits_nowhere_is_named(plan, staged, capsys):
    with pytest.raises(FlameError, match=r"stage 3 \(long\): No layout fits"):
        plan(f"{staged()} --gpus 16 --memory 80 --stages.long.training.seq_len 4194304")
    assert "[[stages]]" not in capsys.readouterr().out


def test_a_stages_own_layout_need_not_suit_the_gpus(plan, staged):
    flags = "--training.global_batch_size 32 --stages.long.parallelism.context_parallel_degree 64"
    output = plan(f"{staged()} {flags} --gpus 16 --memory 80")
    assert [rows for rows, _ in planned(staged(output))[0]] == [32] * 4


@pytest.mark.slow
def test_a_run_that_has_begun_keeps_its_rows_on_more_gpus(plan, tmp_path):
    argv = tiny_job(tmp_path, training__global_batch_size=None, training__stop_at_step=1)
    assert run_tiny(argv) == 0
    assert "global_batch_size = 12\n" in plan(f"{shlex.join(argv)} --gpus 4 --memory 80")


def _most_disk(argv, run):
    """The most bytes that the checkpoints took, and the export's."""
    from flame.checkpoint import folder
    from flame.engine.run import run_job

    sizes, commit = [], folder.commit

    def commit_and_measure(*args):
        path = commit(*args)
        sizes.append(sum(file.stat().st_size for file in (run / "checkpoint").rglob("*")))
        return path

    folder.commit = commit_and_measure
    assert run_job(load_config(argv), lambda: False) == 0
    return max(sizes), (run / "model.safetensors").stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "keep", "counts"),
    # Before step 13 is saved: the milestones 3, 5 and 10, and 2, 4, 6, 8 and 12, or 12 alone.
    [("AdamW", 0, (5, 3)), ("Muon", 1, (1, 3))],
)
def test_the_disk_is_that_of_a_real_run(tmp_path, optimizer, keep, counts):
    stages = '[[stages]]\nname = "a"\nsteps = 3\n[[stages]]\nname = "b"\nsteps = 10\n'
    (tmp_path / "job.toml").write_text(stages)
    argv = tiny_job(
        tmp_path,
        TINY | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1},
        job__config_file=tmp_path / "job.toml",
        training__steps=None,
        training__global_batch_size=1,
        optimizer__name=optimizer,
        checkpoint__interval=2,
        checkpoint__keep_every=5,
        checkpoint__keep_latest_k=keep,
        checkpoint__export_dtype="bfloat16",
    )
    jobs = preflight(load_config(argv), 1).jobs
    disk = estimate_disk(jobs, shape_of(jobs[0], 1)[0], [1, 1])
    checkpoints, export = run_ranks(1, _most_disk, argv, tmp_path / "run", init_group=False)[0]
    assert (disk.kept, disk.milestones) == counts
    assert disk.export_bytes == pytest.approx(export, rel=0.01)
    assert disk.total == pytest.approx(checkpoints + export, rel=0.02)


@pytest.mark.parametrize(
    ("flags", "checkpoints", "bytes_each"),
    [
        ("--checkpoint.interval 1000 --checkpoint.keep_latest_k 0", 50, 12),
        ("--checkpoint.keep_latest_k 3 --checkpoint.keep_every 10000", 3 + 4 + 1, 12),
        ("--checkpoint.keep_latest_k 3 --training.max_rollbacks 1", 3 + 1 + 1, 12),
        # The run takes 39.5 days.
        (
            "--checkpoint.keep_latest_k 0 --checkpoint.interval_type seconds "
            "--checkpoint.interval 86400",
            40,
            12,
        ),
        ("--checkpoint.enable_checkpoint false", 1, 4),
        ("--checkpoint.keep_latest_k 3 --validation.dataset mock --validation.interval 9", 5, 12),
    ],
)
def test_the_disk_is_stated(plan, flags, checkpoints, bytes_each):
    output = plan(f"{JOB} --gpus 8 --memory 80 --training.max_rollbacks 0 {flags}")
    gib = 8_030_261_248 * (checkpoints * bytes_each + 2) / 2**30
    assert f"# Disk: up to {gib:,.1f} GiB" in output


def test_the_disk_counts_what_earlier_stages_keep_for_good(tmp_path):
    stage = '[[stages]]\nname = "{}"\nsteps = 10\ncheckpoint.keep_latest_k = {}\n'
    (tmp_path / "job.toml").write_text("".join(map(stage.format, "abc", (0, 1, 1))))
    keys = {"checkpoint__interval": 2, "validation__dataset": "mock", "validation__interval": 4}
    argv = tiny_job(tmp_path, job__config_file=tmp_path / "job.toml", training__steps=None, **keys)
    jobs = preflight(load_config(argv), 1).jobs
    disk = estimate_disk(jobs, shape_of(jobs[0], 1)[0], [1] * 3)
    # 2, 4, 6, 8 and 28; 10 and 20; and the best of b and of c.
    assert "(5 kept + 2 milestones + 2 best validated + 1 being written)" in disk.describe()


def test_planning_imports_no_torch():
    script = """
import sys
from pathlib import Path
from flame.cli.plan import main
main(["--gpus", "2", "--memory", "1"])
sys.exit("torch" in sys.modules or "transformers" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_teacher_counts_in_the_memory_and_the_time_and_rules_out_pipelines(plan, tmp_path):
    (tmp_path / "config.json").write_text(Path("configs/llama_70B.json").read_text())
    flags = f"{JOB} --gpus 16 --memory 80 --all"
    alone, taught = plan(flags), plan(f"{flags} --distill.teacher {tmp_path}")
    assert {row["pp"] for row in rows_of(taught)} == {"1"} < {row["pp"] for row in rows_of(alone)}
    student, teacher = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) param", taught))
    before, after = (rows_of(output)[-1] for output in (alone, taught))
    # Its shard in bfloat16, and a few gathered blocks of 1.6 GiB.
    gathered = float(after["weights"]) - float(before["weights"]) - 2 * teacher / 16 / 2**30
    assert 1.6 < gathered < 8 and after["optim"] == before["optim"]
    speeds = [int(re.search(r"([\d,]+) tokens/s", o)[1].replace(",", "")) for o in (alone, taught)]
    assert speeds[0] / speeds[1] == pytest.approx(1 + teacher / student / 3, rel=0.1)

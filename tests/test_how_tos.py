"""Each how-to's commands run as they are written, but for their sizes."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.data.corpus import documents, write
from tests.support.chat import turns, write_records
from tests.support.jobs import read_metrics
from tests.support.quantized import GPT_OSS, publish
from tests.test_manual import ROOT, blocks
from tests.tools.upcycle.test_command import save_dense

STEPS = "--training.steps=3 --training.seq_len=32 --training.compile=false --metrics.log_freq=1"
ROWS = "--training.global_batch_size=2 --training.batch_size=1 --validation.steps=1"
NARROW = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 2, "intermediate_size": 64}
SMALL_MODEL = " ".join(f"--model.overrides.{field}={size}" for field, size in NARROW.items())
SCALED = {"NGPU=8": "NGPU=2", "stop_at_step 100": "stop_at_step 1", "at_step 200": "at_step 2"}
SCALED |= {"tokens=1e5,2e5": "tokens=128,256", "tokens 1e5": "tokens 128"}
# Only what computes is shrunk: a plan and a SLURM script are of the real job.
FLAME = """python() { "$PYTHON" "$@"; }
flame() {
  in_place=$( ((BASH_SUBSHELL > 1)) && echo exec || true)  # So that a kill of $! reaches it.
  case $1 in
    ladder) "$PYTHON" -m flame "$@" $SMALL --flops=5e10 ;;
    train | verify | data | sweep) $in_place "$PYTHON" -m flame "$@" $SMALL ;;
    *) "$PYTHON" -m flame "$@" ;;
  esac
}
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path):
    def follow(page, more_flags="", sizes=f"{STEPS} {ROWS}"):
        page = ROOT / "docs" / page
        names = re.findall(r"Save this as `(.*?)`", page.read_text())
        for name, recipe in zip(names, blocks(page, "toml"), strict=True):
            (tmp_path / name).write_text(recipe)
        script = "".join(blocks(page, "bash"))
        for real, small in SCALED.items():
            script = script.replace(real, small)
        done = subprocess.run(
            ["bash", "-ec", FLAME + script],
            cwd=tmp_path,
            env=os.environ | {"PYTHON": sys.executable, "SMALL": f"{sizes} {more_flags}"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    (tmp_path / "corpus").mkdir()
    write(tmp_path / "corpus/a.jsonl", documents(50))
    write(tmp_path / "held-out.jsonl", documents(5, tag="h"))
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return follow


def losses(run):
    return {line["step"]: line["loss"] for line in read_metrics(run) if "loss" in line}


def test_the_first_run(follow, tmp_path):
    output = follow("how-to/first-run.md", SMALL_MODEL)
    assert json.loads(next(line for line in output.splitlines() if line[:1] == "{"))["step"] == 1
    first, _, third = losses(tmp_path / "exp/first").values()
    assert first == pytest.approx(10.8, abs=0.2) and third < first - 0.2
    assert (tmp_path / "exp/first/report.png").exists() and "The history of" in output


@pytest.mark.exhaustive
def test_continuing_a_model(follow, tmp_path):
    follow("how-to/continue-a-model.md", "--training.steps=1")
    whole, adapted = losses(tmp_path / "exp/continued"), losses(tmp_path / "exp/lora")
    assert whole == pytest.approx(adapted, rel=1e-4) and whole[1] < 8
    assert (tmp_path / "exp/lora/adapter_model.safetensors").exists()


@pytest.mark.exhaustive
def test_upcycling(follow, tmp_path):
    save_dense(home := tmp_path / "HuggingFaceTB")  # A folder comes before a hub id.
    (home / "dense").rename(home / "SmolLM2-135M")
    follow("how-to/upcycle.md")
    assert [line["step"] for line in read_metrics(tmp_path / "exp/moe") if "expert_load" in line]


@pytest.mark.exhaustive
def test_starting_from_quantized_weights(follow, tmp_path):
    publish(tmp_path / "openai/gpt-oss-20b", GPT_OSS)
    follow("how-to/quantized.md")
    assert list(losses(tmp_path / "exp/oss")) == [1, 2, 3]
    assert "quant" not in (tmp_path / "models/oss/config.json").read_text()


@pytest.mark.exhaustive
def test_scaling_up(follow, tmp_path):
    script = follow("how-to/scale-up.md", SMALL_MODEL)
    assert list(losses(tmp_path / "exp/big")) == [1, 2]
    assert "#SBATCH --nodes=4" in script and 'dump_folder = "exp/big"' in script


@pytest.mark.exhaustive
def test_extending(follow, tmp_path):
    follow("extending.md")
    runs = [tmp_path / "exp" / name for name in ("lion", "sums", "classify")]
    plain, cautious = sorted(tmp_path.glob("exp/lions/*cautious=*"))
    assert [len(losses(run)) for run in (*runs, plain, cautious)] == [3] * 5
    assert losses(plain) != losses(cautious)


@pytest.mark.exhaustive
def test_stages_and_a_branch(follow, tmp_path):
    output = follow("how-to/stages.md", sizes="--validation.steps=1")
    assert max(losses(tmp_path / "exp/life")) == 35 and max(losses(tmp_path / "exp/cooldown")) == 25
    assert "exp/life at step 20" in output and json.loads(output.splitlines()[-1])["step"] == 20
    assert (tmp_path / "models/mean/model.safetensors").exists()


@pytest.mark.exhaustive
def test_chat_tuning(follow, tmp_path):
    write_records(
        tmp_path / "chats.jsonl", [{"messages": turns("Hi", "Hello.", system="Be kind.")}]
    )
    follow("how-to/chat.md", "--training.steps=1")
    assert losses(tmp_path / "exp/tuned")[1] < 8  # Random weights give 10.8.


@pytest.mark.exhaustive
def test_a_dead_node_and_a_spike(follow, tmp_path):
    output = follow("how-to/long-run.md", sizes="")
    assert re.findall(r"^exp/long +([a-z]+) ", output, re.M) == ["dead", "finished"]
    assert "spike at step 142" in output and max(losses(tmp_path / "exp/long")) == 160


@pytest.mark.exhaustive
def test_from_raw_text_to_a_tool_call(follow, tmp_path):
    assert "Hello! How can I help?" in follow("how-to/tools.md", sizes="")
    program, shown = blocks(ROOT / "docs/how-to/tools.md", "python", "text")
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == shown
    )


@pytest.mark.exhaustive
def test_a_sweep(follow, tmp_path):
    said = follow("how-to/sweep.md", sizes=f"--training.seq_len=32 {ROWS}")
    assert said.count("The best optimizer.lr for each") == 2 and "from the base" in said
    tables = [(tmp_path / f"exp/{name}/sweep.csv").read_text() for name in ("rates", "changes")]
    assert [len(table.splitlines()) for table in tables] == [1 + 6, 1 + 3]


@pytest.mark.exhaustive
def test_distillation(follow, tmp_path):
    follow("how-to/distill.md", "--training.steps=1 --model.overrides.num_hidden_layers=1")
    taught, alone = (read_metrics(tmp_path / "exp" / name)[0] for name in ("student", "alone"))
    assert taught["loss"] == pytest.approx(alone["loss"], abs=1e-4)
    assert taught["teacher_kl"] > 1 and "teacher_kl" not in alone


@pytest.mark.exhaustive
def test_a_ladder(follow, tmp_path):
    said = follow("how-to/ladder.md", sizes="--training.flops=1e11 --training.seq_len=32")
    forecast = json.loads((tmp_path / "exp/big/forecast.json").read_text())["val_loss"]
    assert re.search(rf"forecast +{forecast:.4f} .* The run's", said)


@pytest.mark.exhaustive
def test_multi_token_prediction(follow, tmp_path):
    follow("how-to/mtp.md")
    assert all("mtp_loss" in line for line in read_metrics(tmp_path / "exp/drafts"))
    (program,) = blocks(ROOT / "docs/how-to/mtp.md", "python")
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert output.startswith(b"def __init__(")

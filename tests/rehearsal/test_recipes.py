"""Each shipped large recipe at its real size, as one rank of its world."""

import json

import pytest

from flame.config.loading import load_config
from flame.tools.plan.job import PlacedJob
from flame.tools.plan.planner import shape_of
from flame.tools.plan.search import estimate
from flame.tools.plan.speed import Hardware
from tests.rehearsal.support import ROOT
from tests.support.jobs import flags
from tests.support.published import vision_8b_settings, wan_settings

pytestmark = pytest.mark.rehearsal

# An H100 has 79.2 GiB. NCCL's buffers and CUDA's own take some, which the null GPU does not see.
ROOM_GIB = 76


def text(_):
    return {"model__tokenizer_path": "bytes"}


def vision(folder):
    return vision_8b_settings(folder) | {"validation__dataset": "mock", "training__data_probs": 1}


def video(folder):
    return wan_settings(folder) | {"video__prompts": "[]"}


# The world's size, and a global batch that cuts any accumulation to two microsteps.
RECIPES = {
    "flame/models/fla.toml": (8, None, text),
    "configs/llama_8B_float8.toml": (8, 16, text),
    "configs/llama_8B_128k.toml": (32, 8, text),
    "configs/llama_70B_3d.toml": (512, None, text),
    "configs/vision_8B_s3.toml": (32, 64, vision),
    "configs/wan_lora.toml": (1, None, video),
}
COSTLY = ("configs/llama_70B_3d.toml", "configs/vision_8B_s3.toml", "configs/llama_8B_128k.toml")
SMALL = {f"configs/quickstart_{name}.toml" for name in ("video", "vision", "moe", "chat")}
MIXTURE = "configs/moe_30B.toml"


def test_no_recipe_is_left_out():
    assert {f"configs/{path.name}" for path in ROOT.glob("configs/*.toml")} <= {
        *RECIPES,
        *SMALL,
        MIXTURE,
        "configs/efficient.toml",  # Only a part of a recipe.
    }


def without_vision_weights():
    from flame.tasks.vision.model import VisionLanguage

    VisionLanguage.initial_weights = lambda *_: iter(())


def without_video_weights():
    from flame.tasks.video.model import FlowMatching

    FlowMatching.initial_weights = lambda *_: iter(())


@pytest.mark.parametrize(
    ("recipe", "rank"),
    [
        *((recipe, 0) for recipe in RECIPES if recipe not in COSTLY),
        *(pytest.param(recipe, 0, marks=pytest.mark.exhaustive) for recipe in COSTLY),
        pytest.param("configs/llama_70B_3d.toml", 511, marks=pytest.mark.exhaustive),
    ],
)
def test_a_recipe_fits_an_h100_and_never_stalls_it(tmp_path, rehearse, recipe, rank):
    size, rows, offline = RECIPES[recipe]
    argv = flags(
        job__config_file=ROOT / recipe,
        job__dump_folder=tmp_path / "run",
        training__dataset="mock",
        training__global_batch_size=rows,
        training__num_workers=0,
        metrics__log_freq=100,
        **offline(tmp_path),
    )
    before = {vision: without_vision_weights, video: without_video_weights}.get(offline)
    start = {"stop_at_step": 2, "pretend": (size, rank), "before": before}
    found = rehearse(argv, **start)
    print(json.dumps({name: found.last[name] for name in ("launches", "peak_gib", "reserved_gib")}))
    assert found.faults() == []
    assert 5 < found.last["peak_gib"] <= found.last["reserved_gib"] < ROOM_GIB


@pytest.mark.exhaustive
def test_the_mixture_fits_an_h100_as_planned_with_one_wait_a_layer(tmp_path, rehearse):
    argv = flags(
        job__config_file=ROOT / MIXTURE,
        job__dump_folder=tmp_path / "run",
        model__config=ROOT / "configs/moe_30B.json",
        training__dataset="mock",
        training__global_batch_size=256,
        training__num_workers=0,
        metrics__log_freq=100,
        **text(tmp_path),
    )
    found = rehearse(argv, stop_at_step=2, pretend=(16, 0))
    job = load_config(argv)
    planned = estimate(PlacedJob.of(job, shape_of(job, 1)[0], 16), Hardware(16, 80)).memory.peak
    print(planned / 2**30, {n: found.last[n] for n in ("launches", "peak_gib", "reserved_gib")})
    assert planned / 2**30 == pytest.approx(found.last["peak_gib"], rel=0.15)
    assert found.last["reserved_gib"] < ROOM_GIB
    # Two microsteps, in which each of 48 layers is run and then recomputed.
    assert (found.last["host_syncs"], found.last["recompiles"]) == (2 * 48 * 2, 0)

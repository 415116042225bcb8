import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from flame.config.loading import load_config
from flame.engine.build import build_task
from flame.engine.preflight import preflight
from flame.optim.schedule import lr_factor
from flame.tasks.video.data.listing import builtin_clips, moving_square
from flame.tasks.video.wan.encoders import Vae
from flame.tasks.video.wan.files import WORDS, save_builtin_pipeline
from tests.support.jobs import flags, read_metrics
from tests.support.published import wan_settings
from tests.support.ranks import run_ranks
from tests.tasks.video.clips import decoded
from tests.tasks.video.support import plain_pipeline
from tests.tools.verify.test_verify import failures

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.mark.slow
def test_the_wan_recipe_builds_the_real_architecture(tmp_path):
    recipe = ["--job.config_file", str(CONFIGS / "wan_lora.toml")]
    assert load_config(recipe).model.pretrained == "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    config = load_config([*recipe, *flags(**wan_settings(tmp_path))])
    preflight(config, 8)
    task = build_task(config)
    (stage,) = task.model.reference().parts.values()
    sizes = {True: 0, False: 0}
    for parameter in stage.module.parameters():
        sizes[parameter.requires_grad] += parameter.numel()
    assert sizes == {False: 1_418_996_800, True: 30 * 8 * 2 * 32 * 1536}
    assert task.data.row_tokens == 13 * 30 * 52
    with torch.device("meta"):
        latents, ones = [torch.empty(16, 13, 60, 104)], torch.ones(1)
        stage.module.to("meta")(latents, [torch.empty(40, 4096)], latents, ones, ones).backward()
    factors = [lr_factor(config.lr_scheduler, step, 3000) for step in (500, 1000, 3000)]
    assert factors == [0.5, 1, 1]


def test_the_builtin_vae_keeps_a_thumbnail(tmp_path):
    save_builtin_pipeline(tmp_path)
    vae, frames = Vae(tmp_path, torch.device("cpu"), tiles=False), moving_square("red", "up", 12)
    (posterior,) = vae.encode(frames[None])
    found = vae.decode(torch.tensor(posterior["mean"]))[::4, ::8, ::8]
    expected = frames[::4].reshape(5, 8, 8, 8, 8, 3).mean(axis=(2, 4))
    assert np.abs(found - expected).max() < 2


def test_the_builtin_tokenizer_has_the_words_of_the_builtin_captions():
    captions = " ".join(clip.caption for clip in builtin_clips("train"))
    assert sorted(WORDS.split()) == sorted(set(captions.split()))


def builtin_files(folder):
    folder /= str(torch.distributed.get_rank())
    save_builtin_pipeline(folder)
    plain_pipeline(folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.glob("*/*")}


@pytest.mark.slow
def test_every_rank_makes_the_same_builtin_pipeline(tmp_path):
    first, second = run_ranks(2, builtin_files, tmp_path)
    assert first == second


@pytest.mark.exhaustive
def test_the_quickstart_learns_offline_and_its_lora_works_in_plain_diffusers(tmp_path):
    command = [sys.executable, "-m", "flame", "train", "--job.config_file"]
    command += [str(CONFIGS / "quickstart_video.toml"), "--job.dump_folder", str(tmp_path / "run")]
    command += ["--training.steps", "400"]  # The recipe's 1,000 only lower the loss further.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, env=os.environ | offline | {"NGPU": "1"}, check=True)
    first, *_, last = [m["val_loss"] for m in read_metrics(tmp_path / "run") if "val_loss" in m]
    assert last <= 0.8 * first

    pipeline = plain_pipeline(tmp_path / "run/base")
    pipeline.load_lora_weights(tmp_path / "run", weight_name="pytorch_lora_weights.safetensors")
    size = {"num_frames": 17, "height": 64, "width": 64, "max_sequence_length": 8}
    steps = {"num_inference_steps": 20, "guidance_scale": 1.0}
    generator = torch.Generator().manual_seed(42)
    (frames,) = pipeline("a red square moves right", generator=generator, **size, **steps).frames
    saved = decoded(tmp_path / "run/samples/step-400/1.mp4")
    assert np.abs(frames * 255 - saved).mean() < 4
    red, green, blue = saved.mean(axis=(0, 1, 2))
    assert red > max(green, blue) + 10


@pytest.mark.slow
def test_verify_checks_the_whole_of_a_model_that_cannot_be_built_smaller(tmp_path):
    argv = flags(job__config_file=CONFIGS / "quickstart_video.toml", video__cache_folder=tmp_path)
    assert failures(argv, 2) == set()

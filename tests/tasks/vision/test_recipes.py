"""The shipped vision-language recipes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from flame.config.loading import load_config
from flame.engine.build import build_task
from flame.tasks.vision.data.shapes import draw_shapes
from tests.support.jobs import flags
from tests.support.published import vision_8b_settings

ROOT = Path(__file__).parents[3]


@pytest.mark.exhaustive
def test_the_quickstart_names_nine_in_ten_new_pictures(tmp_path):
    """It trains the model of configs/quickstart_vision.json."""
    argv = flags(job__config_file="configs/quickstart_vision.toml", job__dump_folder=tmp_path)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = ["bash", "train.sh", *argv]
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    model = AutoModelForImageTextToText.from_pretrained(tmp_path)
    processor, shapes = AutoProcessor.from_pretrained(tmp_path), draw_shapes(200, "test")
    images = [shape.image for shape in shapes]
    inputs = processor(text=["<image>"] * len(shapes), images=images, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    captions = processor.batch_decode(ids, skip_special_tokens=True)
    right = [caption == shape.caption for caption, shape in zip(captions, shapes, strict=True)]
    assert sum(right) >= 0.9 * len(shapes)


@pytest.fixture
def cluster_recipe(tmp_path):
    (tmp_path / "shards").mkdir()
    for name in ("captions", "documents", "text", "held_out"):
        (tmp_path / f"shards/{name}.txt").write_text(f"s3://bucket/{name}/{{00000..00999}}.tar\n")
    recipe = ROOT / "configs/vision_8B_s3.toml"
    return flags(job__config_file=recipe, **vision_8b_settings(tmp_path))


def test_the_cluster_recipe_passes_the_checks_and_gives_a_script(tmp_path, cluster_recipe):
    command = [sys.executable, "-m", "flame", "submit", *cluster_recipe, "--job.dry_run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "#SBATCH --nodes=4" in done.stdout


def test_the_cluster_recipe_has_the_sizes_that_it_states(cluster_recipe):
    task = build_task(load_config(cluster_recipe))
    assert round(task.model.build_model().num_parameters() / 1e9, 1) == 8.6
    assert task.model.encoder.tile_tokens == 81

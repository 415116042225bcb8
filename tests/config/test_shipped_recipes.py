from pathlib import Path

import pytest
import tomli
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from flame.config import reference
from flame.config.loading import load_config
from flame.config.model import ModelConfig
from flame.engine.preflight import preflight
from flame.families.model_config import read_model_fields
from flame.families.shape import Shape
from flame.tools.plan.job import PlacedJob
from flame.tools.plan.planner import shape_of
from flame.tools.plan.search import estimate
from flame.tools.plan.speed import Hardware
from tests.models.architectures import SHIPPED_FLA

PARAMETERS = {
    "transformer_340M": 373_867_520,
    "transformer_1B": 1_364_297_728,
    "transformer_7B": 7_241_732_096,
    "llama_8B": 8_030_261_248,
    "llama_70B": 70_553_706_496,
}
GPUS = {
    "flame/models/fla.toml": 8,
    "configs/llama_8B_float8.toml": 8,
    "configs/llama_8B_128k.toml": 32,
    "configs/llama_70B_3d.toml": 512,
}


def test_every_shipped_file_is_tested():
    tested = {*GPUS, *(f"configs/{name}.json" for name in PARAMETERS)}
    tested |= {f"configs/{file}" for file in SHIPPED_FLA}
    # The other tasks' recipes are tested with those tasks.
    with_tasks = "".join(path.read_text() for path in Path("tests").rglob("test_*recipes.py"))
    untested = {path for path in Path("configs").iterdir() if str(path) not in tested}
    assert not [path for path in untested if path.name not in with_tasks]


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_shipped_model_has_its_known_size(name):
    fields = read_model_fields(ModelConfig(config=f"configs/{name}.json"))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields))
    assert model.num_parameters() == Shape.from_fields(fields).parameters == PARAMETERS[name]


@pytest.mark.parametrize(("recipe", "gpus"), GPUS.items())
def test_a_shipped_recipe_passes_the_checks_and_is_estimated_to_fit(recipe, gpus, tmp_path):
    config = load_config(["--job.config_file", recipe, "--job.dump_folder", str(tmp_path)])
    preflight(config, gpus)
    fields = read_model_fields(config.model)
    assert config.training.seq_len <= fields["max_position_embeddings"]
    job = PlacedJob.of(config, Shape.from_fields(fields), gpus)
    assert estimate(job, Hardware(gpus, memory_gib=79)).fits


@pytest.mark.parametrize(
    ("file", "all_and_active"),
    [
        ("moe_30B.json", (30_435_129_344, 2_993_160_192)),
        ("quickstart_moe.json", (1_446_208, 527_488)),
    ],
)
def test_a_shipped_mixture_has_its_known_size(file, all_and_active):
    shape, faults = shape_of(load_config(["--model.config", f"configs/{file}"]), 2)
    assert ((shape.parameters, shape.matrix_parameters), faults) == (all_and_active, {})


@pytest.mark.parametrize(
    ("file", "ranks"),
    [("moe_30B.toml", 16), ("quickstart_moe.toml", 2), ("quickstart_chat.toml", 2)],
)
def test_a_shipped_mixture_or_staged_recipe_passes_the_checks(file, ranks, tmp_path):
    flags = ["--job.config_file", f"configs/{file}", "--job.dump_folder", str(tmp_path)]
    preflight(load_config(flags), ranks)


def test_the_efficient_recipe_leaves_the_model_and_the_data_to_those_that_extend_it():
    sections = tomli.loads(Path("configs/efficient.toml").read_text())
    assert set(sections) == {"optimizer", "scaling", "init", "lr_scheduler"}


def test_the_manual_has_the_current_list_of_keys():
    _, _, keys = Path("docs/configuration.md").read_text().partition("\n### ")
    assert f"### {keys}" == reference.markdown(), (
        "Replace the tables in docs/configuration.md by `python -m flame.config.reference`."
    )

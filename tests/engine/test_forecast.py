import json
from dataclasses import replace

import pytest

from flame.config.loading import load_config
from flame.engine.forecast import digest_of_job, without_stale_forecast
from flame.engine.plan import plan_run
from tests.support.jobs import TINY, tiny_job


@pytest.mark.parametrize(
    ("flag", "is_kept"),
    [
        ("--training.seed=1", True),
        ("--training.batch_size=6", True),
        ("--validation.interval=3", True),
        ("--training.steps=11", False),
        ("--training.global_batch_size=24", False),
        ("--lr_scheduler.decay_ratio=0.5", False),
        ("--model.overrides.rms_norm_eps=0.1", False),
        ("--scaling.base_width=16", False),
        ("an edit of the model's file", False),
    ],
)
def test_a_forecast_stays_only_with_the_settings_that_it_was_made_for(tmp_path, flag, is_kept):
    argv = tiny_job(tmp_path)
    forecast = {"val_loss": 2.0, "settings": digest_of_job(load_config(argv), 10)}
    if flag.startswith("--"):
        argv.append(flag)
    else:
        (tmp_path / "model.json").write_text(json.dumps(TINY | {"hidden_act": "relu"}))
    recipe = plan_run(load_config(argv), 1).recipe
    recipe = recipe.with_section(replace(recipe.job, forecast=forecast))
    assert without_stale_forecast(recipe).job.forecast == (forecast if is_kept else {})

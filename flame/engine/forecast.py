"""Keeping job.forecast, which `flame ladder` writes, only in a run that it was made for."""

import json
import logging
import re
from dataclasses import replace

import xxhash

from flame.checkpoint.history import INITIAL_PATH, OPERATIONAL_KEYS
from flame.config.keys import KEYS
from flame.config.schema import JobConfig
from flame.config.writing import split_secrets
from flame.families.model_config import read_model_fields
from flame.log import ONCE_A_RUN

logger = logging.getLogger(__name__)

# A forecast holds for any seed. The model counts by its fields, and the held-out text by
# what a report finds to have been scored. Epochs turn prepack on by themselves.
_IDLE = re.compile(r"job\.(?!task)|validation\.|training\.(seed|prepack)|model\.(config|overrides)")


def digest_of_job(job: JobConfig, steps: int) -> str:
    """A hash of the model, the length, and the settings that decide what a job learns."""
    public = split_secrets(job)[0]
    names = {name for name in KEYS.keys() - OPERATIONAL_KEYS if not _IDLE.match(name)}
    keys = (KEYS[name] for name in (*names, INITIAL_PATH))
    # Defaults are left out, so that a new key changes no digest.
    settings = {key.name: key.value_in(public) for key in keys if key.is_changed_in(public)}
    parts = [settings, steps, read_model_fields(job.model)]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def without_stale_forecast(recipe: JobConfig) -> JobConfig:
    """The planned `recipe`, without a job.forecast that was made for other settings."""
    if not (forecast := recipe.job.forecast):
        return recipe
    is_comparable = recipe.job.task == "causal_lm" and not recipe.stages
    if is_comparable and forecast.get("settings") == digest_of_job(recipe, recipe.training.steps):
        return recipe
    message = "job.forecast was made for other settings, so the run's report leaves it out."
    logger.info(message, extra=ONCE_A_RUN)
    return recipe.with_section(replace(recipe.job, forecast={}))

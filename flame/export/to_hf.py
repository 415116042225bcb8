"""A checkpoint as a Hugging Face folder. This runs in one process, whatever layout saved it."""

import logging
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from flame.checkpoint.folder import step_path
from flame.checkpoint.manifest import MODEL, DamagedCheckpoint, has_manifest, read_manifest
from flame.checkpoint.matching import require_same_shapes, weight_keys
from flame.checkpoint.ranks import Ranks, explain
from flame.checkpoint.reading import StoredTensors
from flame.checkpoint.start import verify
from flame.config.schema import ModelConfig
from flame.data.tokenizer import load_tokenizer
from flame.errors import UserError
from flame.export.assets import TOKENIZER, find_assets, is_remote_code
from flame.export.publish import publishing, read_record
from flame.export.shards import SHARD_BYTES, write_shards
from flame.export.source import RunSettings, Source, find_source
from flame.families.model_config import read_model_fields
from flame.models.build import build_on_meta, hf_config, stored_tensors
from flame.models.pretrained import vocabulary_names

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"


def export_run(
    run: Path,
    *,
    step: int | None = None,
    config: str | None = None,
    tokenizer: str | None = None,
    output: Path | None = None,
    dtype: str | None = None,
    checkpoint: Path | None = None,
    trust_remote_code: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> Path:
    """Export a step of `run`, by default its latest, and return the folder that it went to.

    `checkpoint` names a step's folder that lies elsewhere than among the run's checkpoints.
    """
    try:
        source = find_source(run, step, checkpoint)
        output = _output_folder(source, output)
        trusted = trust_remote_code or source.settings.trust_remote_code
        dtype = dtype or source.settings.dtype
        # An imported step brings its own assets.
        assets = find_assets(source.checkpoint) or find_assets(source.run)
        if assets is None and not (config and tokenizer):
            raise UserError(
                f"{source.run} stores no model config or tokenizer. Give --config and --tokenizer."
            )
        if has_manifest(source.checkpoint):
            verify(source.checkpoint, Ranks(None), {MODEL})
        stored = StoredTensors(source.checkpoint)
        model, keys = _matching_model(_model_config(config, assets, trusted), stored, trusted)
        origin = _origin(source.checkpoint, source.step, dtype)
        with publishing(output, origin) as folder:
            eos_id = _write_tokenizer(folder, tokenizer, assets, model, trusted)
            cast = getattr(torch, dtype) if dtype else None
            _write_configs(folder, model, cast or _main_dtype(stored, keys), eos_id, assets)
            write_shards(folder, model, stored, keys, cast, shard_bytes)
    except DamagedCheckpoint as error:
        raise UserError(f"{error} Restore it, or choose another --step.") from None
    except Exception as error:
        raise explain(error, f"export {run}") from error
    logger.info("Exported %s to %s.", source.checkpoint, output)
    return output


def is_exported(run: Path, step: int) -> bool:
    """Whether `run` holds a whole export of this step, as its checkpoint and settings now are."""
    record, settings = read_record(run), RunSettings.read(run)
    if not record.get("origin") or not all((run / name).exists() for name in record["files"]):
        return False
    expected = _origin(step_path(settings.checkpoints, step), step, settings.dtype)
    return all(
        record["origin"][key] == value for key, value in expected.items() if value is not None
    )


def _origin(checkpoint: Path, step: int | None, dtype: str | None) -> dict[str, Any]:
    checksum = read_manifest(checkpoint).checksum if has_manifest(checkpoint) else None
    return {"step": step, "checkpoint_checksum": checksum, "dtype": dtype}


def _output_folder(source: Source, output: Path | None) -> Path:
    output = output or source.default_output
    if output is None:
        raise UserError(f"{source.checkpoint} is in no run folder. Give --output.")
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. Give a folder as --output.")
    if output.resolve().is_relative_to(source.checkpoint.resolve()):
        raise UserError(f"{output} is within the checkpoint. Give another folder as --output.")
    return output


def _model_config(given: str | None, assets: Path | None, trusted: bool) -> PretrainedConfig:
    if given is None:
        try:
            return AutoConfig.from_pretrained(str(assets), trust_remote_code=trusted)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise UserError(
                    f"The model in {assets} has code of its own. Add --trust_remote_code to run it."
                ) from None
            raise UserError(
                f"Could not read the config in {assets}: {error} Give --config."
            ) from None
    section = ModelConfig(config=given, trust_remote_code=trusted)
    return hf_config(read_model_fields(section), section)


def _matching_model(
    config: PretrainedConfig, stored: StoredTensors, trusted: bool
) -> tuple[PreTrainedModel, dict[str, str]]:
    """The model on meta, and the checkpoint's key for each of its tensors."""
    model = build_on_meta(config, trusted)
    keys = weight_keys(stored, stored_tensors(model))
    # Training grows the vocabulary to the tokenizer's, so a recipe's own config may have less.
    rows = [stored.shapes[keys[name]][0] for name in vocabulary_names(model) if name in keys]
    text_config = config.get_text_config()
    if rows and rows[0] > _vocabulary_size(model):
        logger.info("The vocabulary is %d, not the config's %d.", rows[0], text_config.vocab_size)
        text_config.vocab_size = rows[0]
        model = build_on_meta(config, trusted)
    shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    require_same_shapes(stored, keys, shapes)
    return model, {name: keys[name] for name in shapes}


def _vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def _main_dtype(stored: StoredTensors, keys: dict[str, str]) -> torch.dtype:
    values: Counter[torch.dtype] = Counter()
    for key in keys.values():
        values[stored.dtype(key)] += math.prod(stored.shapes[key])
    return values.most_common(1)[0][0]


def _write_tokenizer(
    folder: Path, given: str | None, assets: Path | None, model: PreTrainedModel, trusted: bool
) -> int | None:
    """Returns the EOS of a tokenizer that was given; a stored one's is in the stored config."""
    if given is None:
        assert assets is not None
        if (assets / TOKENIZER).is_dir():
            shutil.copytree(assets / TOKENIZER, folder, dirs_exist_ok=True)
        else:
            logger.warning("The export has no tokenizer, as none is stored. Give --tokenizer.")
        return None
    tokenizer = load_tokenizer(given, trusted)
    rows = _vocabulary_size(model)
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer {given} has {tokenizer.vocab_size} ids, and the checkpoint's "
            f"vocabulary only {rows}. Give the tokenizer that the model was trained with."
        )
    tokenizer.save(folder)
    return tokenizer.eos_id


def _write_configs(
    folder: Path,
    model: PreTrainedModel,
    dtype: torch.dtype,
    eos_id: int | None,
    assets: Path | None,
) -> None:
    config = model.config
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    for part in (model, config):
        if is_remote_code(type(part)):
            custom_object_save(part, folder)
    config.save_pretrained(folder)
    if assets and (assets / GENERATION_CONFIG).is_file():
        shutil.copyfile(assets / GENERATION_CONFIG, folder / GENERATION_CONFIG)
        return
    generation = GenerationConfig.from_model_config(config)
    if eos_id is not None:
        generation.eos_token_id = eos_id
    generation.save_pretrained(folder)

"""A checkpoint as a Hugging Face folder. This runs in one process, whatever layout saved it."""

import logging
import math
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from flame.checkpoint.folder import step_path
from flame.checkpoint.manifest import MODEL, DamagedCheckpoint, has_manifest, read_manifest
from flame.checkpoint.matching import require_same_shapes, weight_keys
from flame.checkpoint.ranks import Ranks, explain
from flame.checkpoint.reading import StoredTensors
from flame.checkpoint.start import verify
from flame.config.schema import ModelConfig
from flame.data.tokenizer import load_tokenizer
from flame.data.tokenizer_class import pin_tokenizer_class
from flame.errors import UserError
from flame.export.adapter import BASE, AdaptedTensors, has_adapters, is_published, write_adapter
from flame.export.assets import TOKENIZER, find_assets
from flame.export.card import write_card
from flame.export.code import store_code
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
    lora: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Path:
    """Export a step of `run`, by default its latest, and return the folder that it went to.

    `checkpoint` names a step's folder that lies elsewhere than among the run's checkpoints.
    `lora` is adapter or merged, in place of the run's lora.export.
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
        stored = _stored_weights(source, lora)
        lora = (lora or source.settings.lora.export) if isinstance(stored, AdaptedTensors) else None
        model_config = _model_config(config, assets, trusted, source.settings.library)
        model, keys = _matching_model(model_config, stored, trusted)
        cast = getattr(torch, dtype) if dtype else None
        main_dtype = cast or _main_dtype(stored, keys)
        with publishing(output, _origin(source.checkpoint, source.step, dtype, lora)) as folder:
            eos_id = _write_tokenizer(folder, tokenizer, assets, model, trusted)
            home: Path | None = folder
            if isinstance(stored, AdaptedTensors) and lora == "merged":
                stored.merge_for(model)
            elif isinstance(stored, AdaptedTensors):
                base = None if config else source.settings.unchanged_base
                home = None if base and is_published(base, model, stored, keys) else folder / BASE
                name = _absolute(str(output / BASE) if home else str(base), is_path=bool(home))
                write_adapter(folder, model, stored, name, main_dtype)
            if home is not None:
                home.mkdir(exist_ok=True)
                _write_configs(
                    home, model, main_dtype, eos_id, assets, code=None if config else assets
                )
                write_shards(home, model, stored, keys, cast, shard_bytes)
            pin_tokenizer_class(folder)
            write_card(folder, output, source.run, source.step)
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
    lora = settings.lora.export if settings.lora.rank else None
    expected = _origin(step_path(settings.checkpoints, step), step, settings.dtype, lora)
    return all(
        record["origin"].get(key) == value for key, value in expected.items() if value is not None
    )


def _origin(
    checkpoint: Path, step: int | None, dtype: str | None, lora: str | None
) -> dict[str, Any]:
    checksum = read_manifest(checkpoint).checksum if has_manifest(checkpoint) else None
    return {"step": step, "checkpoint_checksum": checksum, "dtype": dtype, "lora": lora}


def _stored_weights(source: Source, lora: str | None) -> StoredTensors:
    stored = StoredTensors(source.checkpoint)
    if not has_adapters(stored):
        if lora:
            raise UserError(f"{source.checkpoint} holds no LoRA adapters. Leave out --lora.")
        return stored
    if not source.settings.lora.rank:
        raise UserError(
            f"{source.checkpoint} holds LoRA adapters, whose alpha is in their run's job.toml. "
            "Export the step from within its run folder."
        )
    return AdaptedTensors(stored, source.settings.lora.scale)


def _absolute(model: str, is_path: bool) -> str:
    """A hub id as it is, and a folder so that it is found from anywhere."""
    path = Path(model).expanduser()
    return str(path.resolve()) if is_path or path.is_dir() else model


def _output_folder(source: Source, output: Path | None) -> Path:
    output = output or source.default_output
    if output is None:
        raise UserError(f"{source.checkpoint} is in no run folder. Give --output.")
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. Give a folder as --output.")
    if output.resolve().is_relative_to(source.checkpoint.resolve()):
        raise UserError(f"{output} is within the checkpoint. Give another folder as --output.")
    return output


def _model_config(
    given: str | None, assets: Path | None, trusted: bool, library: Any
) -> PretrainedConfig:
    section = ModelConfig(config=given or str(assets), trust_remote_code=trusted, library=library)
    try:
        return hf_config(read_model_fields(section), section)
    except UserError as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The model in {section.config} has code of its own. Add --trust_remote_code to "
                "run it."
            ) from None
        if given or "pip install" in str(error):
            raise
        raise UserError(f"Could not read the config in {assets}: {error} Give --config.") from None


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
    code: Path | None,
) -> None:
    """`code` holds the model's code as it was when the run started, if it has any."""
    config = model.config
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    files = list(code.glob("*.py")) if code else []
    for file in files:
        shutil.copyfile(file, folder / file.name)
    if not files:
        store_code(folder, config)
    config.save_pretrained(folder)
    if assets and (assets / GENERATION_CONFIG).is_file():
        shutil.copyfile(assets / GENERATION_CONFIG, folder / GENERATION_CONFIG)
        return
    generation = GenerationConfig.from_model_config(config)
    if eos_id is not None:
        generation.eos_token_id = eos_id
    generation.save_pretrained(folder)

"""A checkpoint as a folder that transformers loads."""

import json
import logging
import math
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel

from flame.checkpoint.manifest import DamagedCheckpoint, read_state
from flame.checkpoint.matching import require_same_shapes, weight_keys
from flame.checkpoint.reading import StoredTensors
from flame.config.schema import ModelConfig
from flame.data.tokenizer import load_tokenizer
from flame.data.tokenizer_class import pin_tokenizer_class
from flame.data.tokenizer_probes import is_same_tokenizer
from flame.errors import UserError
from flame.export.adapter import BASE, AdaptedTensors, is_published, write_adapter
from flame.export.request import Request
from flame.export.shards import write_shards
from flame.families.model_config import read_model_fields
from flame.families.vision import VISION_FAMILIES
from flame.models.assets import TOKENIZER, TOKENIZER_DIGESTS
from flame.models.build import build_on_meta, hf_config, stored_tensors
from flame.models.code import store_code
from flame.models.pretrained import vocabulary_names

logger = logging.getLogger(__name__)

GENERATION_CONFIG = "generation_config.json"


def writer(request: Request) -> Callable[[Path], None]:
    """Checks that the weights fit the config, and gives the function that writes the folder."""
    stored, assets, settings = request.stored, request.assets, request.source.settings
    config = _model_config(request.config, assets, request.trusted, settings.library)
    if config.model_type in VISION_FAMILIES and (request.config or request.tokenizer):
        raise UserError(
            "A vision-language model is exported with the config and processor that its run has "
            "stored, since they have to agree. Leave out --config and --tokenizer."
        )
    if assets and not request.tokenizer:
        _require_same_tokenizer(request.source.checkpoint, assets / TOKENIZER_DIGESTS)
    model, keys = _matching_model(config, stored, request.trusted)
    cast = getattr(torch, request.dtype) if request.dtype else None
    main_dtype = cast or _main_dtype(stored, keys)

    def write(folder: Path) -> None:
        eos_id = _write_tokenizer(folder, request.tokenizer, assets, model, request.trusted)
        home: Path | None = folder
        if isinstance(stored, AdaptedTensors) and request.lora == "merged":
            stored.merge_for(model)
        elif isinstance(stored, AdaptedTensors):
            base = None if request.config else settings.unchanged_base
            home = None if base and is_published(base, model, stored, keys) else folder / BASE
            name = _absolute(str(request.output / BASE) if home else str(base), is_path=bool(home))
            write_adapter(folder, model, stored, name, main_dtype)
        if home is not None:
            home.mkdir(exist_ok=True)
            code = None if request.config else assets
            _write_configs(home, model, main_dtype, eos_id, assets, code)
            write_shards(home, model, stored, keys, cast, request.shard_bytes)
        pin_tokenizer_class(folder)

    return write


def _require_same_tokenizer(checkpoint: Path, digests: Path) -> None:
    try:
        state = read_state(checkpoint) if digests.is_file() else None
    except DamagedCheckpoint:  # Whole weights can be exported without it.
        return
    if state is None:
        return
    trained, kept = state["data"]["tokenizer"], json.loads(digests.read_bytes())
    if not is_same_tokenizer(trained, kept):
        raise UserError(
            f"{checkpoint} was trained with the tokenizer {trained['name']}, and the run has since "
            f"changed to {kept['name']}, which gives other ids. Give the former as --tokenizer."
        )


def _absolute(model: str, is_path: bool) -> str:
    """A hub id as it is, and a folder so that it is found from anywhere."""
    path = Path(model).expanduser()
    return str(path.resolve()) if is_path or path.is_dir() else model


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
    # Training sets the language model's special ids, which stale ones of the whole would outweigh.
    is_vision = config.model_type in VISION_FAMILIES
    generation = GenerationConfig.from_model_config(config.text_config if is_vision else config)
    if eos_id is not None:
        generation.eos_token_id = eos_id
    generation.save_pretrained(folder)

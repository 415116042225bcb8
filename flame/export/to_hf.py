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
from transformers import PretrainedConfig, PreTrainedModel

from flame.checkpoint.frozen import UNTRAINED, open_untrained
from flame.checkpoint.matching import is_of_mtp, part_keys, require_same_shapes, weight_keys
from flame.checkpoint.reading import StoredTensors
from flame.config.model import ModelConfig
from flame.config.task_schema import owner_of
from flame.data.tokenizers.chat import TEMPLATE_FILE, ChatTemplate
from flame.data.tokenizers.chatml import template_text
from flame.data.tokenizers.saving import make_tokenizer_portable
from flame.data.tokenizers.tokenizer import is_same_tokenizer, load_tokenizer
from flame.errors import UserError
from flame.export.adapter import BASE, AdaptedTensors, is_published, write_adapter
from flame.export.config_files import save_portable_config, true_config, write_generation_config
from flame.export.source import ExportSource
from flame.export.task_hooks import Request
from flame.export.weight_files import write_shards
from flame.families.model_changes import LENGTH, ROPE, as_exported, declared_length, model_changes
from flame.families.model_config import decoded, read_model_fields
from flame.models.assets import PROCESSOR_FILES, TOKENIZER, TOKENIZER_DIGESTS
from flame.models.build import build_on_meta, hf_config, stored_names, stored_tensors
from flame.models.code import store_code
from flame.models.experts import expert_layers
from flame.models.vocabulary import as_ids
from flame.models.weights import mtp_names
from flame.models.weights.pretrained import vocabulary_names
from flame.models.weights.untrained import whole_model
from flame.run_folder import ASSETS

logger = logging.getLogger(__name__)

# What storing a config adds to it, or changes in it.
_STORAGE_FIELDS = ("auto_map", "architectures", "transformers_version", "_name_or_path")


def writer(request: Request) -> Callable[[Path], None]:
    """Check that the weights fit the config, and return the function that writes the folder."""
    stored, assets, settings = request.stored, request.assets, request.source.settings
    config = _model_config(request)
    if owner_of(config.model_type) and (request.config or request.tokenizer):
        raise UserError(
            f"A {config.model_type} model is exported with the config and processor that its run "
            "has stored, since they have to agree. Leave out --config and --tokenizer."
        )
    if request.config:
        _require_trained_model(request, config)
    if assets and not request.tokenizer:
        _require_same_tokenizer(request.source, assets / TOKENIZER_DIGESTS)
    model, keys, extra = _matching_model(config, stored, request.trusted)
    untrained = open_untrained(request.source.checkpoint)
    kept = part_keys(untrained, UNTRAINED)
    whole, names = whole_model(config, model, kept)
    declared = true_config(
        config if whole is not model else model.config, model, kept, request.trusted
    )
    declared.architectures = [type(whole).__name__]
    ahead = _prediction_layers(request.source, model, keys, extra, declared) if extra else {}
    cast = getattr(torch, request.dtype) if request.dtype else None
    main_dtype = cast or _main_dtype(stored, keys)

    def write(folder: Path) -> None:
        stops: Any = _write_tokenizer(folder, request, model)
        if not request.tokenizer:
            _write_template(folder / TEMPLATE_FILE, request.source)
        is_imported = (request.source.checkpoint / ASSETS).is_dir()
        if stops is None and not is_imported:
            stops = getattr(model.config.get_text_config(), "eos_token_id", None)
        if (folder / TEMPLATE_FILE).is_file() and not owner_of(config.model_type):
            stops = as_ids(stops) + _end_of_turn(folder, request.trusted)
        home: Path | None = folder
        if isinstance(stored, AdaptedTensors) and request.lora == "merged":
            stored.merge_for(model)
        elif isinstance(stored, AdaptedTensors):
            is_changed = request.config or request.source.recipe.get("model", {}).get("overrides")
            base = None if is_changed else settings.unchanged_base
            if base and Path(base).resolve() == request.output.resolve():
                base = None  # This export takes its place.
            is_base = base and is_published(base, config.model_type, model, stored, keys)
            home = None if is_base else folder / BASE
            name = _absolute(str(request.output / BASE) if home else str(base), is_path=bool(home))
            write_adapter(folder, model, stored, name, main_dtype)
        if home is not None:
            home.mkdir(exist_ok=True)
            code = None if request.config else assets
            _write_configs(home, declared, main_dtype, stops, assets, code)
            published = {names[name]: key for name, key in keys.items()}
            biases = _routing_biases(model)
            in_block = tuple(name.split(".", 3)[-1] for name in biases)
            uncast = [*map(names.__getitem__, biases), *(n for n in ahead if n.endswith(in_block))]
            write_shards(
                home,
                whole,
                stored,
                published | ahead,
                cast,
                request.shard_bytes,
                uncast=uncast,
                untrained=untrained,
            )
        make_tokenizer_portable(folder)

    return write


def _prediction_layers(
    source: ExportSource,
    model: PreTrainedModel,
    keys: dict[str, str],
    extra: dict[str, str],
    declared: PretrainedConfig,
) -> dict[str, str]:
    """The checkpoint's keys of the trained `extra` layers by their published names, if any.

    The config `declared` is made to count them.
    """
    index = {name: mtp_names.split_name(name)[0] for name in extra}
    config, names, stored = model.config, stored_names(model), max(index.values()) + 1
    logger.info("%s", mtp_names.export_notice(config, stored))
    layers = mtp_names.exported_layers(config, stored)
    if source.recipe.get("mtp", {}).get("weight") == 0:
        before = (stretch.settings for stretch in source.history.stretches)
        trained = max((s["mtp.layers"] for s in before if s.get("mtp.weight")), default=0)
        if trained < layers:
            logger.info("The export leaves out %d, as mtp.weight has been 0.", layers - trained)
            layers = trained
    if not layers:
        return {}
    mtp_names.declare_layers(declared, config, layers)
    ends = [keys[names[name]] for name in vocabulary_names(model)]
    return mtp_names.published_keys(config, {n: extra[n] for n in extra if index[n] < layers}, ends)


def _write_template(file: Path, source: ExportSource) -> None:
    """Write the chat template that trained the step. Without one, the tokenizer's own stays."""
    if template := source.recipe.get("training", {}).get("chat_template"):
        file.write_text(template_text(template), encoding="utf-8")
    # Earlier releases stored the latest stage's template in place of the tokenizer's.
    elif file.is_file() and file.read_text("utf-8") in source.settings.chat_templates:
        file.unlink()


def _end_of_turn(tokenizer: Path, trusted: bool) -> list[int]:
    """The ids that end an assistant's turn. Empty for a template that flame cannot read."""
    try:
        return ChatTemplate(load_tokenizer(str(tokenizer.resolve()), trusted)).stop_ids
    except UserError:
        return []


def _require_same_tokenizer(source: ExportSource, digests: Path) -> None:
    if not source.state or not digests.is_file():
        return
    trained, kept = source.state["data"]["tokenizer"], json.loads(digests.read_bytes())
    has_more = len(kept.get("added", "")) > len(trained.get("added", ""))
    if has_more or not is_same_tokenizer(trained, kept):
        raise UserError(
            f"{source.checkpoint} was trained with the tokenizer {trained['name']}, and the run "
            f"has since changed to {kept['name']}, which gives other ids. Give the former as "
            "--tokenizer."
        )


def _routing_biases(model: PreTrainedModel) -> list[str]:
    """The names of the routers' biases. They stay in float32, or other experts would be chosen."""
    # Code that comes with a model has DeepSeek's, without the experts interface.
    unfused = [name for name in model.state_dict() if name.endswith("e_score_correction_bias")]
    return [*unfused, *(layer.bias for layer in expert_layers(model) if layer.bias)]


def _absolute(model: str, is_path: bool) -> str:
    """Return `model` as an absolute path if it is a folder, and unchanged if it is a Hub id."""
    path = Path(model).expanduser()
    return str(path.resolve()) if is_path or path.is_dir() else model


def _model_config(request: Request) -> PretrainedConfig:
    """The config to export: that of --config, or else the step's own."""
    given, assets, source = request.config, request.assets, request.source
    section = ModelConfig(
        config=given or str(assets),
        trust_remote_code=request.trusted,
        library=source.settings.library,
    )
    try:
        fields = read_model_fields(section) if given or assets else {}
        if not given and source.state.get("model"):
            # The assets are the latest stage's, which may have another rope_theta, say.
            stored = {name: fields[name] for name in _STORAGE_FIELDS if name in fields}
            fields = decoded(source.state["model"]) | stored
        config = hf_config(fields, section)
    except UserError as error:
        if "trust_remote_code" in str(error):
            raise UserError(
                f"The model in {section.config} has code of its own. Add --trust_remote_code to "
                "run it."
            ) from None
        if given or not assets or "pip install" in str(error):
            raise
        raise UserError(f"Could not read the config in {assets}: {error} Give --config.") from None
    _declare_trained_length(config.get_text_config(), source.recipe.get("training", {}))
    return config


def _declare_trained_length(config: Any, training: dict[str, Any]) -> None:
    fields = {name: getattr(config, name, None) for name in (LENGTH, ROPE)}
    if (trained := declared_length(fields, training)) != fields[LENGTH]:
        logger.info("%s is %d, as trained, and not %d.", LENGTH, trained, fields[LENGTH])
        config.max_position_embeddings = trained


def _require_trained_model(request: Request, config: PretrainedConfig) -> None:
    source, given = request.source, json.loads(config.to_json_string(use_diff=False))
    training = source.recipe.get("training", {})
    then, now = (as_exported(fields, training) for fields in (source.state.get("model", {}), given))
    if changes := [c for c in model_changes(then, now) if c.path[0] not in request.open_fields]:
        raise UserError(
            f"--config {request.config} is not the model that {source.checkpoint} was trained as: "
            f"{'; '.join(map(str, changes))}. Leave out --config for the step's own. To change a "
            "field on purpose, edit the export's config.json."
        )


def _matching_model(
    config: PretrainedConfig, stored: StoredTensors, trusted: bool
) -> tuple[PreTrainedModel, dict[str, str], dict[str, str]]:
    """The model on meta, and the checkpoint's keys for its tensors and for those of [mtp]."""
    model = build_on_meta(config, trusted)
    keys = weight_keys(stored, own := stored_tensors(model))
    extra = {name: keys.pop(name) for name in list(keys) if is_of_mtp(name) and name not in own}
    # Training grows the vocabulary to the tokenizer's, so a recipe's own config may have less.
    rows = [stored.shapes[keys[name]][0] for name in vocabulary_names(model) if name in keys]
    text_config = config.get_text_config()
    if rows and rows[0] > _vocabulary_size(model):
        logger.info("The vocabulary is %d, not the config's %d.", rows[0], text_config.vocab_size)
        text_config.vocab_size = rows[0]
        model = build_on_meta(config, trusted)
    if isinstance(stored, AdaptedTensors):
        stored.grow(
            (keys[n] for n in vocabulary_names(model) if n in keys), _vocabulary_size(model)
        )
    shapes = {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}
    require_same_shapes(stored, keys, shapes)
    return model, {name: keys[name] for name in shapes}, extra


def _vocabulary_size(model: PreTrainedModel) -> int:
    return len(model.get_input_embeddings().get_parameter("weight"))


def _main_dtype(stored: StoredTensors, keys: dict[str, str]) -> torch.dtype:
    """The dtype of most of the stored values."""
    values: Counter[torch.dtype] = Counter()
    for key in keys.values():
        values[stored.dtype(key)] += math.prod(stored.shapes[key])
    return values.most_common(1)[0][0]


def _write_tokenizer(folder: Path, request: Request, model: PreTrainedModel) -> int | None:
    """Write the given tokenizer and return its EOS, or the stored one and return None.

    Either gains the special tokens that the step was trained with.
    """
    given, assets, trusted = request.tokenizer, request.assets, request.trusted
    special = request.source.recipe.get("model", {}).get("special_tokens", ())
    if given is None:
        assert assets is not None
        if not (stored := assets / TOKENIZER).is_dir():
            logger.warning("The export has no tokenizer, as none is stored. Give --tokenizer.")
        elif special:
            load_tokenizer(str(stored.resolve()), trusted, special).save(folder)
        else:
            shutil.copytree(stored, folder, dirs_exist_ok=True)
        return None
    tokenizer = load_tokenizer(given, trusted, special)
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
    config: PretrainedConfig,
    dtype: torch.dtype,
    stops: int | list[int] | None,
    assets: Path | None,
    code: Path | None,
) -> None:
    """Write the model's config and code. `code` holds that code as it was at the run's start."""
    text = config.get_text_config()
    config.dtype = text.dtype = dtype
    files = list(code.glob("*.py")) if code else []
    for file in files:
        shutil.copyfile(file, folder / file.name)
    if not files:
        store_code(folder, config)
    save_portable_config(folder, config)
    # Training sets the language model's special ids, which stale ones of the whole would outweigh.
    write_generation_config(folder, text, stops, assets)
    for name in PROCESSOR_FILES if assets and config.sub_configs else ():
        if (kept := Path(assets or "", name)).is_file():
            shutil.copyfile(kept, folder / name)

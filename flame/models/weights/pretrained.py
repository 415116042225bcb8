"""A published model's weights, under the names of the model that we built."""

import copy
import json
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from flame.checkpoint.matching import fits, some
from flame.errors import UserError
from flame.families.fla import MODEL_TYPE as FLA_TRANSFORMER
from flame.families.fla import stock_parameter_name
from flame.models.build import auto_class, stored_names
from flame.models.experts import fused_experts
from flame.models.weights.quantized import Found, Shape, dequantized, quantization


def converted(stored: Found, model: PreTrainedModel) -> Found:
    """Stored tensors under the model's names, as transformers would convert them on loading.

    That fuses experts, for example. Nothing is read until it is asked for.
    """
    steps, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    found: Found = {}
    sources: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=dot_natural_key):  # Expert 2 comes before expert 10.
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if name in wanted and pattern is not None:
            sources.setdefault(name, []).append((key, pattern))
        else:
            found[name if name in wanted else key] = stored[key]

    def convert(name: str, read: Callable[[str], torch.Tensor]) -> dict[str, Any]:
        converter = copy.deepcopy(by_pattern[sources[name][0][1]])
        for key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, partial(read, key))  # type: ignore[arg-type]
        results = converter.convert(name, model, model.config)
        return {target: t[0] if isinstance(t, list) else t for target, t in results.items()}

    def read_converted(name: str, target: str) -> torch.Tensor:
        return convert(name, lambda key: stored[key][1]())[target]

    for name in sources:
        blanks = convert(name, lambda key: torch.empty(stored[key][0], device="meta"))
        found |= {n: (tuple(t.shape), partial(read_converted, name, n)) for n, t in blanks.items()}
    return found


WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
# Older models saved these buffers, which are now computed.
_COMPUTED_BUFFERS = re.compile(r"\.(inv_freq|position_ids|attn\.bias|masked_bias)$")
_UNREADABLE = (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError, EOFError)
Readers = Mapping[str, Callable[[], torch.Tensor]]


class PretrainedWeights(Mapping[str, torch.Tensor]):
    """A model's tensors by name. Each is read from its file whenever it is asked for."""

    def __init__(
        self, readers: Readers, unused: Readers | None = None, stored: Found | None = None
    ) -> None:
        self._readers = readers
        # What the files hold besides, by its name in them.
        self.unused = unused or {}
        # All that they hold, by those names, with shapes. What was quantized is in float32.
        self.stored = stored or {}

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def open_pretrained(
    source: str, model: PreTrainedModel, trust_remote_code: bool = False
) -> PretrainedWeights:
    """Every name of `model.state_dict()`, in the dtype and with the vocabulary of `source`.

    The files are read a tensor at a time. Only if that leaves some of a dense model's tensors
    unfound does transformers load the whole model, since its class may rename them as it loads.
    Quantized tensors come in float32, or if they are unused, in the dtype that the config names.
    """
    try:
        fields = read_json(source, "config.json") or {}
        settings, files = quantization(source, fields), _weight_files(source)
        raw, kinds = _in_files(files) if files else (_in_pickles(source), {})
        stored = dequantized(source, settings, raw, kinds, torch.float32)
        converts = bool(get_model_conversion_mapping(model, add_legacy=False))
        found = converted(stored, model) if converts else _best_spelling(stored, model)
        lacking = set(stored_names(model).values()) - found.keys() - set(vocabulary_names(model))
        may_rename = not settings and (not files or (converts and not fused_experts(model)))
        if lacking and may_rename and not (stored and fields.get("model_type") == FLA_TRANSFORMER):
            # By its own class where that can read the source, as fla replaces Auto's mamba2.
            is_own_type = fields.get("model_type") == model.config.model_type
            loader = type(model) if is_own_type else auto_class(model.config.model_type)
            found = _found_by(loader, source, _only_dtype(files), trust_remote_code)
    except _UNREADABLE as error:
        raise UserError(f"Could not read the weights of {source}: {error}") from error
    tied = fields.get("tie_word_embeddings", getattr(model.config, "tie_word_embeddings", False))
    readers, spare = _matched(source, found, model, tied)
    # A tensor that is only renamed keeps its reader.
    left = {id(found[name][1]) for name in spare}
    rounded = dequantized(source, settings, raw, kinds, declared_dtype(fields) or torch.bfloat16)
    unused = {key: rounded[key][1] for key, (_, read) in stored.items() if id(read) in left}
    return PretrainedWeights(readers, unused, stored)


def open_available(source: str, model_class: Any) -> Mapping[str, torch.Tensor]:
    """The tensors of `model_class` that `source` has, even with another head or tower."""
    # Otherwise transformers lists every tensor of those.
    level = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        files = _weight_files(source)
        is_scaled = any(kind.startswith("F8") for *_, kind in _headers(files))
        if quantization(source, read_json(source, "config.json") or {}) or is_scaled:
            raise UserError(
                f"{source} is quantized. Only a language model can start from such weights, and "
                "no vision encoder or custom task. Give its unquantized weights."
            )
        found = _found_by(model_class, source, _only_dtype(files), False)
    except _UNREADABLE as error:
        raise UserError(f"Could not read the weights of {source}: {error}") from error
    finally:
        transformers_logging.set_verbosity(level)
    return PretrainedWeights({name: reader for name, (_, reader) in found.items()})


def declared_dtype(fields: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype that a config.json names for its weights, if it is one to compute in."""
    parts = (fields, fields.get("text_config") or {})
    names = (part.get(name) for part in parts for name in ("dtype", "torch_dtype"))
    return next((getattr(torch, n) for n in names if n in ("float32", "bfloat16", "float16")), None)


def vocabulary_names(model: PreTrainedModel) -> list[str]:
    """The state-dict names of the tensors that have a row for each token."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [
        f"{prefix}.{name}"
        for prefix, module in model.named_modules(remove_duplicate=False)
        if any(module is end for end in ends)
        for name, _ in module.named_parameters(recurse=False)
    ]


def find_file(source: str, name: str) -> Path | None:
    """A file of a folder or hub model, downloaded if it must be; None if there is none."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder / name if (folder / name).is_file() else None
    path = cached_file(source, name, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def read_json(source: str, name: str) -> dict | None:
    """A JSON file of a folder or hub model, or None if there is no such file."""
    path = find_file(source, name)
    return json.loads(path.read_bytes()) if path else None


def _weight_files(source: str, whole: str = WEIGHTS) -> list[Path]:
    """The file of that name, or else the shards that its index lists."""
    if single := find_file(source, whole):
        return [single]
    index = read_json(source, f"{whole}.index.json") or {}
    files = []
    for name in sorted(set(index.get("weight_map", {}).values())):
        if (path := find_file(source, name)) is None:
            raise UserError(f"{source} lacks {name}, which its index lists. Download it again.")
        files.append(path)
    return files


def _read_tensor(path: Path, key: str) -> torch.Tensor:
    # Opened for each tensor, so that the file's pages are not kept mapped.
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _headers(files: list[Path]) -> Iterator[tuple[Path, str, Shape, str]]:
    for path in files:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                view = file.get_slice(key)
                yield path, key, tuple(view.get_shape()), view.get_dtype()


def _in_files(files: list[Path]) -> tuple[Found, dict[str, str]]:
    """The files' tensors, and safetensors' names for their dtypes."""
    headers = list(_headers(files))
    found: Found = {key: (shape, partial(_read_tensor, p, key)) for p, key, shape, _ in headers}
    return found, {key: kind for _, key, _, kind in headers}


def _in_pickles(source: str) -> Found:
    found: Found = {}
    for path in _weight_files(source, PICKLED_WEIGHTS):
        is_mappable = zipfile.is_zipfile(path)  # Not what torch saved before its release 1.6.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=is_mappable)
        found |= {key: (tuple(tensor.shape), tensor.detach) for key, tensor in tensors.items()}
    return found


def _best_spelling(stored: Found, model: PreTrainedModel) -> Found:
    """The stored tensors, under whichever known renaming matches most of the model's."""
    names = model.state_dict().keys()

    def with_base_prefix(key: str) -> str:
        return key if key in names else f"{model.base_model_prefix}.{key}"

    def without_base_prefix(key: str) -> str:
        return key.removeprefix(f"{model.base_model_prefix}.")

    renamings: list[Callable[[str], str]] = [str, with_base_prefix, without_base_prefix]
    renamings.append(stock_parameter_name)
    spellings: list[Found] = [{rename(key): stored[key] for key in stored} for rename in renamings]
    return max(spellings, key=lambda found: len(found.keys() & names))


def _only_dtype(files: list[Path]) -> torch.dtype:
    """The dtype that holds every stored value exactly."""
    kinds = {kind for *_, kind in _headers(files) if "F" in kind}
    if len(kinds) == 1:
        return {"BF16": torch.bfloat16, "F16": torch.float16}.get(kinds.pop(), torch.float32)
    return torch.float32


def _found_by(loader: Any, source: str, dtype: torch.dtype, trust_remote_code: bool) -> Found:
    loaded, report = loader.from_pretrained(
        Path(source).expanduser() if source.startswith("~") else source,
        dtype=dtype,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
    )
    return {
        name: (tuple(tensor.shape), tensor.detach)
        for name, tensor in loaded.state_dict().items()
        if name not in report["missing_keys"]  # transformers fills those with random values
    }


def _matched(
    source: str, found: Found, model: PreTrainedModel, tied: bool
) -> tuple[Readers, list[str]]:
    """Return a reader for each of the model's tensors, and the unused names in `found`.

    It refuses a `source` that lacks a tensor, or has one of another size.
    """
    wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    growable = vocabulary_names(model)
    first_names = stored_names(model)
    keys = {}
    for name, first in first_names.items():
        # Either end of a tie may be the one saved. A head that we untie begins as the embedding.
        others = [other for other in first_names if first_names[other] == first]
        if tied and name in growable and name.endswith(".weight"):
            others += [other for other in growable if other.endswith(".weight")]
        keys[name] = next((other for other in others if other in found), name)
    if missing := [name for name, key in keys.items() if key not in found]:
        raise UserError(
            f"{source} lacks {len(missing)} of the model's tensors: {some(missing)}. "
            "Use its own config: unset model.config and model.overrides."
        )
    if resized := [
        f"{name} is {list(found[key][0])} there and {list(wanted[name])} here"
        for name, key in keys.items()
        if not fits(found[key][0], wanted[name], name in growable)
    ]:
        raise UserError(
            f"{source} has {len(resized)} tensors of another size: {some(resized)}. "
            "Use its own config: unset model.config and model.overrides."
        )
    # Some files hold both ends of a tie.
    used = {
        name
        for name, key in keys.items()
        if name == key or (name in found and found[name][1]().equal(found[key][1]()))
    }
    if tied and (heads := [name for name in growable if name in found and name not in used]):
        raise UserError(
            f"{source} stores {some(heads)} with values of its own, but tie_word_embeddings is "
            "true, so they would be dropped. Set it to false, in the config or in model.overrides."
        )
    spare = [key for key in found if key not in used and not _COMPUTED_BUFFERS.search(key)]
    return {name: found[key][1] for name, key in keys.items()}, spare

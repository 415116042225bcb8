"""Building a transformers model with no storage for its large weights, and naming its tensors."""

import difflib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flame.config.model import ModelConfig
from flame.config.task_schema import TaskSchema, owner_of, schema_of
from flame.errors import UserError, nearest
from flame.families.family import FAMILIES
from flame.families.fla import FLA_TYPES, library_of
from flame.families.model_config import read_model_fields
from flame.models.libraries import (
    CUSTOM_PATH,
    cure,
    fla_config_classes,
    is_custom,
    package_of,
    registered_config_class,
    without_idle_fla,
)
from flame.plugins import describe
from flame.seeds import seeded

# Smaller parameters stay real, which keeps values that only a constructor sets, such as A_log.
LARGEST_KEPT_PARAMETER = 2**20
LARGEST_ALLOCATED_STACK = 2**28
# Set on a module whose constructor has told transformers to leave its weights alone.
SELF_INITIALISED = "_flame_self_initialised"
# What peft adds to the names of a layer's own weights, and of its adapter's.
_PEFT_PARTS = re.compile(r"(?:\.base_layer|(?<=\.lora_[AB])\.default)(?=\.\w+$)")


def hf_config(fields: dict[str, Any], model: ModelConfig) -> PretrainedConfig:
    """The config object for these fields, of transformers', fla's or the user's own class."""
    model_type, fields = fields["model_type"], _unquantized(fields)
    config_class: Any = registered_config_class(model_type)
    if owner_of(model_type):
        config_class = CONFIG_MAPPING[model_type]
    is_imported = config_class is not None and is_custom(config_class)
    own_code = fields.get("auto_map", {}).get("AutoConfig")
    if own_code and model.trust_remote_code and model.config and not is_imported:
        source = Path(model.config)
        home = str(source.parent) if source.is_file() else model.config
        try:
            config_class = get_class_from_dynamic_module(own_code, home)
        except Exception as error:
            raise UserError(f"The code of {home} does not load: {describe(error)}") from error
        return config_class.from_dict(fields, name_or_path=home)
    if not is_imported and library_of(fields, model.library) == "fla":
        config_class = fla_config_classes(model_type).get(model_type)
    if config_class is None:
        raise _unknown_type(model_type, model, bool(own_code))
    check_overrides(_new_fields(model), config_class)
    if package_of(config_class) == "fla":
        fields = _with_tuples(fields, config_class)
    try:
        return config_class(**{name: v for name, v in fields.items() if name != "model_type"})
    except Exception as error:  # Config classes validate with many exception types.
        raise UserError(f"{model.config} is not a valid {model_type} config: {error}") from error


def _new_fields(model: ModelConfig) -> dict[str, Any]:
    """The overrides of fields that the model's file lacks.

    A file may have fields that its class does not declare but the model reads, such as head_dim.
    """
    stored: dict[str, Any] = {}
    with suppress(UserError):
        stored = read_model_fields(replace(model, overrides={})) if model.overrides else {}
    return {name: value for name, value in model.overrides.items() if name not in stored}


def _unquantized(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields without quantization_config, which describes files and not the model built."""
    kept = {name: value for name, value in fields.items() if name != "quantization_config"}
    text = kept.get("text_config")
    return kept | ({"text_config": _unquantized(text)} if isinstance(text, dict) else {})


def _with_tuples(fields: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """The fields with tuples for lists, wherever fla's config has a tuple as its default.

    JSON has only lists, and fla's layers compare a field such as dt_limit with a tuple.
    """
    own = [base for base in config_class.__mro__ if package_of(base) == "fla"]
    taken = [p for base in own for p in inspect.signature(base.__init__).parameters.values()]
    names = {parameter.name for parameter in taken if isinstance(parameter.default, tuple)}
    return {n: tuple(v) if n in names and isinstance(v, list) else v for n, v in fields.items()}


def _unknown_type(model_type: str, model: ModelConfig, has_code: bool) -> UserError:
    start = f"{model.config}: model_type {model_type!r} is no causal language model that"
    if model.library == "fla":
        return UserError(f"{start} fla knows. Check it, or set model.library to auto.")
    close = difflib.get_close_matches(model_type, [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *FLA_TYPES])
    hint = f" Did you mean {close[0]!r}?" if close else ""
    if has_code:
        hint = " It comes with code of its own, which runs only with model.trust_remote_code."
    return UserError(
        f"{start} transformers or fla knows.{hint} A model of your own is imported through "
        f"{CUSTOM_PATH}, and must register with AutoConfig and AutoModelForCausalLM."
    )


def check_overrides(
    overrides: dict[str, Any], config_class: Any, setting: str = "model.overrides"
) -> None:
    """Refuse an override that the config class does not know.

    A config keeps any field that it is given, so a misspelt one would do nothing.
    """
    if not overrides or config_class.model_type in FAMILIES:
        return  # The latter are checked before launch, where fla's spellings are known too.
    known = {*inspect.signature(config_class).parameters, *config_class.attribute_map}
    known |= {"model_type", "rope_theta", "rope_scaling"}
    defaults = config_class
    with suppress(TypeError):  # A custom class may have no defaults.
        defaults = config_class()
        known |= set(defaults.to_dict())
    for name in overrides:
        if name not in known and not hasattr(defaults, name):
            raise UserError(
                f"{setting}.{name}: a {config_class.model_type} config has no such field. "
                f"The nearest is {nearest(name, known)}."
            )


def auto_class(model_type: str) -> Any:
    """The Auto class of transformers that builds a model of this type."""
    task = owner_of(model_type)
    return getattr(transformers, (schema_of(task) if task else TaskSchema).auto_class)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    is_matrix = isinstance(module, nn.Linear | nn.Embedding) and name == "weight"
    if not is_matrix and parameter.numel() <= LARGEST_KEPT_PARAMETER:
        return None
    blank: Any = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    blank._is_hf_initialized = True  # Pretending to fill it would take most of a build's time.
    return blank


def _note_self_initialised(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Mark a module whose constructor has initialised its own weights.

    It has to be seen now: once the model is whole, transformers marks every module.
    """
    if getattr(module, "_is_hf_initialized", False) and not isinstance(module, PreTrainedModel):
        setattr(module, SELF_INITIALISED, True)


class _StacksOnMeta(TorchFunctionMode):
    """Keeps a large stack of experts from being allocated before it is made a parameter.

    One layer's may be more than the host can reserve: DeepSeek-V3's takes 28 GiB.
    """

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call in (torch.empty, torch.zeros):
            blank = call(*args, **(kwargs or {}) | {"device": "meta"})
            if blank.ndim == 3 and blank.numel() > LARGEST_ALLOCATED_STACK:
                return blank
        return call(*args, **kwargs or {})


@contextmanager
def matrices_on_meta() -> Iterator[None]:
    """Modules that are constructed within get no storage for their large parameters."""
    with (
        _StacksOnMeta(),
        register_module_parameter_registration_hook(_to_meta),  # type: ignore[arg-type]
        register_module_module_registration_hook(_note_self_initialised),
    ):
        yield


def build_on_meta(
    config: PretrainedConfig, trust_remote_code: bool = False, seed: int = 0, **options: Any
) -> PreTrainedModel:
    """The float32 model with its matrices on meta. Buffers and small parameters hold values."""
    try:
        with matrices_on_meta(), seeded(seed), without_idle_fla():
            return auto_class(config.model_type).from_config(
                config, dtype=torch.float32, trust_remote_code=trust_remote_code, **options
            )
    except Exception as error:  # Constructors check their sizes with many exception types.
        cause = error if package_of(type(config)) == "transformers" else describe(error)
        raise UserError(
            f"A {config.model_type} model cannot be built from this config: {cause}{cure(error)}"
        ) from error


def unfuse_linears(model: nn.Module) -> None:
    """Have fla's MLPs call their last layer, so that an adapter or float8 takes effect."""
    for module in model.modules():
        if getattr(module, "fuse_swiglu", None) is True:
            setattr(module, "fuse_swiglu", False)  # noqa: B010


def stored_names(model: nn.Module) -> dict[str, str]:
    """Map each state-dict name to the name that checkpoints store the tensor under.

    That of a tied tensor is its first, and a weight keeps its name under an adapter.
    """
    first_names: dict[int, str] = {}
    return {
        name: first_names.setdefault(id(tensor), _PEFT_PARTS.sub("", name))
        for name, tensor in model.state_dict(keep_vars=True).items()
    }


def tied_embedding(model: Any, names: dict[str, str], is_shared: bool = False) -> set[str]:
    """The embedding's stored name if the head is tied to it, and else nothing.

    With `is_shared`, the last part runs the embedding too, and these are all of its names.
    Other ties, such as that of BERT's bias, stay within one model part.
    """
    weights = set(model.get_input_embeddings().parameters())
    own = {names[name] for name, parameter in model.named_parameters() if parameter in weights}
    return {name for name, count in Counter(names.values()).items() if is_shared or count > 1} & own


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's tensors by their stored names, with each tied one once."""
    tensors = model.state_dict()
    return {stored: tensors[name] for name, stored in stored_names(model).items()}


def hidden_matrices(model: nn.Module) -> set[str]:
    """The stored names of the matrices that blocks multiply by."""
    names, blocks = stored_names(model), tuple(f"{name}." for name in block_names(model))
    return {
        names[name]
        for name, parameter in model.named_parameters()
        if name.startswith(blocks) and name.endswith(".weight") and parameter.ndim == 2
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
        and "norm" not in name.split(".")[-2].lower()
    }


def block_names(model: nn.Module) -> list[str]:
    """The paths of the repeated layers: the units of sharding, recomputation and compiling."""
    declared = set(getattr(model, "_no_split_modules", None) or ())
    names: list[str] = []
    for name, module in model.named_modules():
        if type(module).__name__ in declared and not (names and name.startswith(f"{names[-1]}.")):
            names.append(name)
    lists = {n: m for n, m in model.named_modules() if isinstance(m, nn.ModuleList)}
    if not names and lists:
        largest = max(lists, key=lambda name: sum(p.numel() for p in lists[name].parameters()))
        names = [f"{largest}.{index}" for index in range(len(lists[largest]))]
    # A layer that shares a weight with another part cannot be sharded on its own.
    ties = [(name, first) for name, first in stored_names(model).items() if name != first]
    return [
        block
        for block in names
        if all(a.startswith(f"{block}.") == b.startswith(f"{block}.") for a, b in ties)
    ]

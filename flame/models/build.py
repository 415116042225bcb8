"""A transformers model with no storage behind its large weights."""

import difflib
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flame.config.names import nearest
from flame.config.schema import ModelConfig
from flame.errors import UserError
from flame.families.family import FAMILIES

# Smaller parameters stay real, which keeps values that only a constructor sets, such as A_log.
LARGEST_KEPT_PARAMETER = 2**20


def hf_config(fields: dict[str, Any], model: ModelConfig) -> PretrainedConfig:
    model_type = fields.get("model_type")
    own_code = fields.get("auto_map", {}).get("AutoConfig")
    if own_code and model.trust_remote_code and model.config:
        config_class: Any = get_class_from_dynamic_module(own_code, model.config)
        return config_class.from_dict(fields, name_or_path=model.config)
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        close = difflib.get_close_matches(str(model_type), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        if own_code:
            hint = " It comes with code of its own, which runs only with model.trust_remote_code."
        raise UserError(
            f"{model.config}: model_type {model_type!r} is no causal language model that "
            f"transformers knows.{hint} (Importing your own through "
            "experimental.custom_model_path is not offered yet.)"
        )
    _check_overrides(model, AutoConfig.for_model(model_type))
    try:
        return AutoConfig.for_model(**fields)
    except Exception as error:  # Config classes validate with many exception types.
        raise UserError(f"{model.config} is not a valid {model_type} config: {error}") from error


def _check_overrides(model: ModelConfig, defaults: PretrainedConfig) -> None:
    """A config keeps any field that it is given, so a misspelt one would do nothing."""
    if defaults.model_type in FAMILIES:
        return  # Checked before launch, where fla's spellings are known too.
    known = {*defaults.to_dict(), *defaults.attribute_map, "rope_theta", "rope_scaling"}
    for name in model.overrides:
        if name not in known and not hasattr(defaults, name):
            raise UserError(
                f"model.overrides.{name}: a {defaults.model_type} config has no such field. "
                f"The nearest is {nearest(name, known)}."
            )


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if parameter is None or parameter.is_meta:
        return None
    is_matrix = isinstance(module, nn.Linear | nn.Embedding) and name == "weight"
    if not is_matrix and parameter.numel() <= LARGEST_KEPT_PARAMETER:
        return None
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def build_on_meta(
    config: PretrainedConfig, trust_remote_code: bool = False, seed: int = 0, **options: Any
) -> PreTrainedModel:
    """The float32 model with its matrices on meta. Buffers and small parameters hold values."""
    hook = register_module_parameter_registration_hook(_to_meta)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=trust_remote_code, **options
            )
    except (ValueError, TypeError, KeyError, AssertionError, ImportError) as error:
        raise UserError(
            f"transformers cannot build a {config.model_type} model from this config: {error}"
        ) from error
    finally:
        hook.remove()


def stored_names(model: nn.Module) -> dict[str, str]:
    """Each state-dict name with the name it is stored under: a tied tensor's is its first."""
    first_names: dict[int, str] = {}
    tensors = model.state_dict(keep_vars=True)
    return {name: first_names.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    tensors = model.state_dict()
    return {name: tensors[name] for name in stored_names(model).values()}


def block_names(model: nn.Module) -> list[str]:
    """The repeated layers: the units of sharding, recomputation and compilation."""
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

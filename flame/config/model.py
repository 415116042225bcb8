"""The sections that describe the model, with its adapters, its experts and float8."""

import re
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

from flame.config.option import option
from flame.errors import UserError

# The value of model.config that names the quickstart's model, wherever flame is installed.
BUILTIN_MODEL = "builtin"
Balance = Literal["auto", "global", "microbatch", "bias", "none"]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    name: str = option("fla", "A label only: model.config decides the architecture.", needs="any")
    config: str | None = option(
        None,
        "The Hugging Face model config: a JSON file, a folder, a hub id, or builtin.",
        local_path="model",
        needs="any",
    )
    pretrained: str | None = option(
        None,
        "A hub id or folder to fine-tune from. Also the default config and tokenizer.",
        local_path="model",
        needs="any",
    )
    tokenizer_path: str | None = option(
        None,
        "The tokenizer: a hub id, a folder, bytes, or tiktoken:NAME_OR_FILE.",
        local_path="model",
        needs="any",
    )
    special_tokens: tuple[str, ...] = option(
        (),
        "Tokens to add to the tokenizer and the model. A stage's are added to the earlier ones.",
        needs="language_model",
    )
    overrides: dict[str, Any] = option(
        {}, "Fields of the model config to change.", needs="model_config"
    )
    library: Literal["auto", "transformers", "fla"] = option(
        "auto", "The library that implements the model.", needs="model_library"
    )
    attention: Literal["auto", "sdpa", "flash", "cudnn", "flex", "flex-tuned", "eager"] = option(
        "auto", "The attention kernel.", needs="attention_kernels"
    )
    trust_remote_code: bool = option(
        False, "Run code that comes with a hub model or tokenizer.", needs="remote_code"
    )
    converters: tuple[Literal["float8"], ...] = option(
        (), "Set to float8 for float8 (FP8) training.", needs="float8"
    )
    print_after_conversion: bool = option(
        False, "Print the model's modules at start-up.", needs="any"
    )


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = option(
        0,
        "Train LoRA adapters of this rank, and freeze the model. 0: off.",
        at_least=0,
        at_most=2**16,
        needs="lora",
    )
    alpha: float | None = option(
        None, "Scales the adapters by alpha / rank. Unset: the rank.", above=0
    )
    target_modules: str | None = option(
        None, "A regex of the linear layers to adapt. Unset: all in the blocks."
    )
    export: Literal["adapter", "merged"] = option(
        "adapter", "Export a peft adapter, or the model with the adapters merged in."
    )

    @property
    def scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank


def check_lora(config: LoraConfig) -> None:
    """Refuse LoRA if its pattern is no regex, or if peft is not installed."""
    if not config.rank:
        return
    try:
        re.compile(config.target_modules or "")
    except re.error as error:
        raise UserError(
            f"lora.target_modules {config.target_modules!r} is not a regex: {error}. "
            "Write one such as 'q_proj|v_proj'."
        ) from None
    if find_spec("peft") is None:
        raise UserError("LoRA needs peft. Install it with pip install 'flame-pretrain[lora]'.")


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    balance: Balance = option(
        "auto",
        "Load balancing of experts. Auto: bias if the router has one, else global.",
        needs="experts",
    )
    aux_loss_coef: float | None = option(
        None,
        "Weight of the load-balancing loss. Unset: the model config's.",
        at_least=0,
        needs="experts",
    )
    bias_update_rate: float = option(
        1e-3, "How far the routing bias moves each step. 0 freezes it.", at_least=0, needs="experts"
    )
    z_loss: float = option(
        0.0,
        "Weight of the router z-loss, which keeps its logits small.",
        at_least=0,
        needs="experts",
    )


@dataclass(frozen=True, kw_only=True)
class MtpConfig:
    layers: int = option(
        0,
        "Extra layers for multi-token prediction. Each predicts one token further ahead. 0: off.",
        at_least=0,
        at_most=16,
        needs="multi_token",
    )
    weight: float = option(
        0.3, "Weight of their mean loss, beside the next token's.", at_least=0, needs="multi_token"
    )


@dataclass(frozen=True, kw_only=True)
class Float8Config:
    enable_float8_linear: bool = option(
        False, "Train linear layers in float8, as model.converters float8 does.", needs="float8"
    )
    recipe_name: Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] = option(
        "tensorwise", "torchao's scaling recipe."
    )
    enable_fsdp_float8_all_gather: bool = option(
        False, "Have FSDP gather weights as float8. Needs tensorwise."
    )
    precompute_float8_dynamic_scale_for_fsdp: bool = option(
        False, "With float8 all-gather, compute all scales in one collective."
    )
    emulate: bool = option(False, "Emulate float8 matmuls, on hardware without them.")


@dataclass(frozen=True, kw_only=True)
class ExperimentalConfig:
    custom_model_path: str | None = option(
        None, "A Python file or package that registers your own model.", local_path="input"
    )

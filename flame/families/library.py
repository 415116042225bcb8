"""Which library builds a model, decided without importing either."""

from importlib.util import find_spec
from typing import Any, Literal

from flame.errors import UserError

# The model types of the release in 3rdparty/fla.txt. A test keeps them equal.
FLA_TYPES = frozenset(
    """abc bitnet cat comba cyclic_flow_attention delta_net deltaformer forgetting_transformer
    gated_deltanet gated_deltaproduct gla gsa hgrn hgrn2 kda lightnet linear_attn
    log_linear_mamba2 mamba mamba2 mamba3 mesa_net mla moba mom nsa parallax path_attn
    precond_gated_deltanet precond_kda raven retnet rodimus rwkv6 rwkv7 samba stickbreaking_attn
    transformer wall_transformer yoco""".split()  # noqa: SIM905
)
# transformers has other models under these names.
SHARED_TYPES = ("bitnet", "mamba", "mamba2")
INSTALL_FLA = "pip install 'flame-pretrain[fla]' (in a checkout: pip install -e '.[fla]')"


def library_of(fields: dict[str, Any], asked: str) -> Literal["transformers", "fla"]:
    """`asked` is model.library. Custom models count as transformers'."""
    model_type = fields["model_type"]
    if asked == "fla":
        return "fla"
    if model_type not in FLA_TYPES:
        return "transformers"
    marks = [name for name in fields if name.startswith("fuse_") or name == "norm_eps"]
    if model_type in SHARED_TYPES and not marks:
        return "transformers"
    if asked == "transformers":
        reason = f"has fla's field {marks[0]}" if model_type in SHARED_TYPES else "is fla's alone"
        raise UserError(
            f"model.library is transformers, but this {model_type} config {reason}. "
            "Set model.library to auto."
        )
    return "fla"


def require_fla(model_type: str) -> None:
    if missing := [name for name in ("fla", "triton", "einops") if find_spec(name) is None]:
        raise UserError(
            f"This {model_type} model is flash-linear-attention's, and {missing[0]} is not "
            f"installed. Install it with {INSTALL_FLA}."
        )

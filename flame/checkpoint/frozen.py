"""A LoRA run's frozen weights. They are saved once, and its steps hold only the rest."""

import re
from collections.abc import Collection

from flame.checkpoint.folder import step_path
from flame.checkpoint.manifest import has_manifest
from flame.checkpoint.store import Location
from flame.errors import UserError

FROZEN = "frozen"
_ADAPTER = re.compile(r"\.lora_[AB]\.weight$")


def is_adapter(name: str) -> bool:
    return _ADAPTER.search(name) is not None


def lacks_frozen(names: Collection[str]) -> bool:
    """Whether these are adapters without the layers that they adapt."""
    adapted = (_ADAPTER.sub(".weight", name) for name in names if is_adapter(name))
    return any(name not in names for name in adapted)


def find_frozen(step: Location) -> Location:
    """The frozen weights that belong to a step's adapters."""
    path = step_path(step.resolve().parent / FROZEN, 0)
    if not has_manifest(path):
        raise UserError(
            f"{step} holds LoRA adapters, and the frozen weights that they belong to are not in "
            f"{path}. Copy the {FROZEN} folder of its run there."
        )
    return path


def refuse_adapters(step: Location, names: Collection[str]) -> None:
    if any(map(is_adapter, names)):
        raise UserError(
            f"{step} holds LoRA adapters. Set the lora keys as they were for it; or export "
            "it with --lora merged, and give that model as model.pretrained of a new run."
        )

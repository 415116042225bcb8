"""Finding a model's tensors among a checkpoint's keys, and saying how the two differ."""

import re
from collections.abc import Collection, Mapping

import torch

from flame.checkpoint.manifest import MODEL, OPTIMIZER, has_manifest
from flame.checkpoint.reading import StoredTensors
from flame.errors import UserError
from flame.families.fla import stock_parameter_name

Shapes = Mapping[str, tuple[int, ...]]

# What fla-org/flame and TorchTitan save beside the weights.
_NOT_WEIGHTS = (f"{OPTIMIZER}.", "lr_scheduler.", "dataloader.", "train_state.")
# What torch.compile and activation checkpointing add to a parameter's name.
_WRAPPER = re.compile(r"(_orig_mod|_checkpoint_wrapped_module)\.")
_HEAD = "lm_head.weight"
_EXAMPLES = 3
# Where a model holds the extra layers of [mtp]. Their tensors' names begin with it.
MTP_LAYERS = "mtp_layers"


def is_of_mtp(name: str) -> bool:
    return name.startswith(f"{MTP_LAYERS}.")


def part_keys(stored: StoredTensors, part: str) -> dict[str, str]:
    """Return the checkpoint's keys of the form `part`.NAME, by NAME."""
    prefix = f"{part}."
    return {key.removeprefix(prefix): key for key in stored.shapes if key.startswith(prefix)}


def weight_keys(stored: StoredTensors, names: Collection[str]) -> dict[str, str]:
    """Map the name of each stored weight to its key in the checkpoint.

    Other tools' checkpoints may prefix or rename weights. They are read in the spelling that
    matches most of `names`, the model's own.
    """
    if has_manifest(stored.folder):
        return part_keys(stored, MODEL)
    bare = {key: key for key in stored.shapes if not key.startswith(_NOT_WEIGHTS)}
    spellings = [
        {rename(_WRAPPER.sub("", name)): key for name, key in keys.items()}
        for keys in (part_keys(stored, MODEL), bare)
        for rename in (str, stock_parameter_name)
    ]
    keys = max(spellings, key=lambda keys: sum(name in keys for name in names))
    if _HEAD in keys and _HEAD not in names and _is_copy(stored, keys[_HEAD], keys.values()):
        del keys[_HEAD]
    return keys


def require_same_shapes(
    stored: StoredTensors, keys: Mapping[str, str], wanted: Shapes, growable: Collection[str] = ()
) -> None:
    """Refuse another model's checkpoint. A `growable` tensor may be stored with fewer rows."""
    found = {name: stored.shapes[key] for name, key in keys.items()}
    resized = [
        f"{name} is {list(found[name])} there and {list(shape)} here"
        for name, shape in wanted.items()
        if name in found and not fits(found[name], shape, name in growable)
    ]
    extra = [name for name in found if name not in wanted]
    differences = {
        "of another size": resized,
        "missing from the checkpoint": [name for name in wanted if name not in found],
        "only in the checkpoint": extra,
    }
    lines = [
        f"  {len(names)} {kind}: {some(names)}" for kind, names in differences.items() if names
    ]
    if not lines:
        return
    cure = "Use the model config that it was trained with, or another checkpoint or run folder."
    if extra == [_HEAD]:
        cure = "Its output head is not tied: set tie_word_embeddings to false in the model config."
    raise UserError("\n".join([f"{stored.folder} holds another model. Tensors:", *lines, cure]))


def some(items: list[str]) -> str:
    """The first few items, for a message."""
    return "; ".join(items[:_EXAMPLES]) + ("; ..." if len(items) > _EXAMPLES else "")


def fits(found: tuple[int, ...], wanted: tuple[int, ...], growable: bool) -> bool:
    """Whether a stored shape can be loaded as the wanted one, which may have more rows."""
    return found == wanted or (growable and found[1:] == wanted[1:] and found < wanted)


def _is_copy(stored: StoredTensors, head: str, keys: Collection[str]) -> bool:
    """Whether the head equals another tensor: other tools save a tied head twice."""
    alike = [key for key in keys if key != head and stored.shapes[key] == stored.shapes[head]]
    values = stored.read(head)
    return any(torch.equal(stored.read(key), values) for key in alike)

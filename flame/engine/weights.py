"""Where a trainer's first weights come from: the task, a checkpoint, or with LoRA both."""

from torch import Tensor

from flame.checkpoint.checkpointer import Checkpointer, Start
from flame.checkpoint.frozen import find_frozen, is_adapter, lacks_frozen
from flame.checkpoint.manifest import MODEL, OPTIMIZER, DamagedCheckpoint, has_manifest, read_state
from flame.checkpoint.matching import part_keys
from flame.checkpoint.ranks import Ranks
from flame.checkpoint.reading import StoredTensors
from flame.checkpoint.start import verify
from flame.engine.world import World
from flame.errors import UserError
from flame.parallel.sharded import ShardedModel
from flame.tasks.task import Task

Tensors = dict[str, Tensor]


def split_frozen(model: ShardedModel) -> tuple[Tensors, Tensors]:
    """The model's frozen parameters, and the tensors that training may change."""
    tensors = model.tensors()
    names = [name for name, parameter in model.parameters.items() if not parameter.requires_grad]
    return {name: tensors.pop(name) for name in names}, tensors


def set_initial_weights(model: ShardedModel, names: list[str], task: Task, world: World) -> None:
    world.together(lambda: model.set_weights(task.initial_weights(names, world.device)))


def load_weights(
    model: ShardedModel,
    optimizer_state: Tensors | None,
    task: Task,
    world: World,
    source: tuple[Checkpointer, Start],
    uses_lora: bool,
) -> None:
    checkpointer, start = source
    ranks, wanted = Ranks(world.host), model.tensors()
    # Weights to start from may lack the rows of ids that the tokenizer has added.
    growable = task.growable() if start.state is None else ()
    stored = ranks.on_first(
        f"load {start.path}", lambda: set(part_keys(StoredTensors(start.path), MODEL))
    )
    has_adapters = any(map(is_adapter, stored))
    if has_adapters and not uses_lora:
        raise UserError(
            f"{start.path} holds LoRA adapters. Set the lora keys as they were for it; or export "
            "it with --lora merged, and give that model as model.pretrained of a new run."
        )
    if has_adapters and start.state is None:
        world.together(lambda: _require_same_alpha(start, task))
    if uses_lora and not has_adapters:
        set_initial_weights(model, list(filter(is_adapter, wanted)), task, world)
        wanted = {name: tensor for name, tensor in wanted.items() if not is_adapter(name)}
    elif lacks_frozen(stored):
        frozen, wanted = split_frozen(model)
        path = ranks.on_first(f"load {start.path}", lambda: find_frozen(start.path))
        try:
            verify(path, ranks)
        except DamagedCheckpoint as error:
            raise UserError(f"{error} It holds the run's frozen weights: restore it.") from None
        once = Start(path, 0, None, has_optimizer=False, own=False)
        checkpointer.load(once, {MODEL: frozen}, growable)
    tensors = {MODEL: wanted} | ({} if optimizer_state is None else {OPTIMIZER: optimizer_state})
    checkpointer.load(start, tensors, growable)


def _require_same_alpha(start: Start, task: Task) -> None:
    """No tensor shows it, and under another alpha the adapters compute something else."""
    state = read_state(start.path) if has_manifest(start.path) else None
    alpha = (state or {}).get("shape", {}).get("lora.alpha")
    if alpha is not None and alpha != task.shape()["lora.alpha"]:
        raise UserError(f"{start.path} was trained with lora.alpha {alpha:g}. Set it to that.")

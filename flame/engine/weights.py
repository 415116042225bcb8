"""Where a trainer's first weights come from: the task, a checkpoint, or both."""

from torch import Tensor

from flame.checkpoint.checkpointer import Checkpointer
from flame.checkpoint.frozen import (
    UNTRAINED,
    find_frozen,
    is_adapter,
    is_of_rows,
    lacks_frozen,
    untrained_readers,
)
from flame.checkpoint.manifest import (
    MODEL,
    OPTIMIZER,
    DamagedCheckpoint,
    has_manifest,
    read_manifest,
)
from flame.checkpoint.matching import is_of_mtp, part_keys
from flame.checkpoint.ranks import Ranks
from flame.checkpoint.reading import StoredTensors, verify
from flame.checkpoint.start import Start
from flame.checkpoint.store import Location
from flame.config.keys import SPECIAL_TOKENS
from flame.engine.lora import needs_new_adapters
from flame.engine.task import Task
from flame.engine.world import World
from flame.errors import UserError
from flame.models.weights.mtp_names import prediction_tensors
from flame.models.weights.pretrained import Readers
from flame.optim.optimizer import Optimizer
from flame.parallel.sharded import ShardedModel

Tensors = dict[str, Tensor]


def split_frozen(model: ShardedModel) -> tuple[Tensors, Tensors]:
    """The model's frozen parameters, and the tensors that training may change."""
    tensors = model.tensors()
    names = [name for name, parameter in model.parameters.items() if not parameter.requires_grad]
    return {name: tensors.pop(name) for name in names}, tensors


def set_initial_weights(model: ShardedModel, task: Task, world: World) -> None:
    """Collective: give a new run's model the weights that its task starts from."""
    world.together(lambda: task.model.require_learnable(model.root, None))
    _initialise(model, list(model.tensors()), task, world)
    model.untrained = world.together(lambda: _own_share(task.model.untrained(), world))


def _initialise(model: ShardedModel, names: list[str], task: Task, world: World) -> None:
    world.together(lambda: model.set_weights(task.model.initial_weights(names, world.device)))


def _own_share(readers: Readers, world: World) -> Tensors:
    """Read this rank's share of the untrained tensors, which the ranks divide by name.

    They are copied, since a file that is only mapped may be gone by the next save.
    """
    return {name: readers[name]().clone() for name in sorted(readers)[world.rank :: world.size]}


def load_weights(
    model: ShardedModel,
    optimizer: Optimizer | None,
    task: Task,
    world: World,
    source: tuple[Checkpointer, Start],
) -> None:
    """Collective: load a checkpoint into the model, and into the optimizer if one is given.

    Adapters that the checkpoint lacks get initial weights, and frozen weights that it leaves out
    are read from the one place where its run saved them.
    """
    checkpointer, start = source
    ranks, wanted = Ranks(world.host), model.tensors()
    # Weights may lack the rows of ids that the tokenizer has gained since.
    added = task.model.shape().get(SPECIAL_TOKENS)
    growable = task.model.parameter_roles().growable if added or not start.state else ()

    def stored_names() -> list[set[str]]:
        opened = StoredTensors(start.path)
        return [set(part_keys(opened, part)) for part in (MODEL, OPTIMIZER, UNTRAINED)]

    path = start.path
    stored, stored_state, untrained = ranks.on_first(f"load {start.path}", stored_names)
    # A branch may have more layers for multi-token prediction than its parent.
    new = [name for name in wanted if is_of_mtp(name) and name not in stored]
    if any(world.share(bool(new))):
        if prediction_tensors(untrained):
            raise UserError(
                f"{start.path} has a base model's layers for multi-token prediction, which it has "
                "not trained. For mtp.layers to train them, export it and give that as "
                "model.pretrained."
            )
        _initialise(model, new, task, world)
    if world.together(lambda: needs_new_adapters(task.model, start, stored)):
        _initialise(model, list(filter(is_adapter, wanted)), task, world)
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
    world.together(lambda: task.model.require_learnable(model.root, start))
    model.untrained = _stored_untrained(path, start.own, world)
    # A stage may train the rows of more tokens than the one before it did, or be the first to.
    wanted = _without_new(wanted, stored)
    growable = {*growable, *filter(is_of_rows, wanted)}
    # An optimizer may begin the state of new rows from their weights.
    if optimizer is None or added != (start.state or {}).get("shape", {}).get(SPECIAL_TOKENS):
        checkpointer.load(start, {MODEL: wanted}, growable)
    if optimizer is None:
        return
    with optimizer.restoring(stored_state) as whole:
        state = _without_new(whole, stored_state)
        checkpointer.load(start, {MODEL: wanted, OPTIMIZER: state}, growable)


def _without_new(tensors: Tensors, stored: set[str]) -> Tensors:
    return {name: t for name, t in tensors.items() if name in stored or not _may_be_new(name)}


def _may_be_new(name: str) -> bool:
    return is_of_rows(name) or is_of_mtp(name)


def _stored_untrained(path: Location, is_verified: bool, world: World) -> Tensors:
    """Collective: this rank's share of a checkpoint's untrained tensors, if it has any."""
    if not world.from_first(lambda: has_manifest(path) and UNTRAINED in read_manifest(path).parts):
        return {}
    if not is_verified:  # A start from weights alone has checked only those.
        verify(path, Ranks(world.host), {UNTRAINED})
    return world.together(lambda: _own_share(untrained_readers(StoredTensors(path)), world))

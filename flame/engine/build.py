"""From a config to a trainer: the only wiring."""

import logging
import os

import torch

from flame.checkpoint.checkpointer import Checkpointer, Start
from flame.config.layout import BatchPlan, plan_batch, resolve_layout
from flame.config.schema import JobConfig
from flame.engine.feed import Feed
from flame.engine.state import Resumed
from flame.engine.summary import log_summary
from flame.engine.trainer import Trainer
from flame.engine.world import World
from flame.optim.adam import Adam
from flame.optim.guard import StepGuard
from flame.parallel.apply import Transforms, parallelize
from flame.parallel.mesh import Mesh
from flame.parallel.sharded import ShardedModel
from flame.tasks.causal_lm import CausalLM
from flame.tasks.task import Task

logger = logging.getLogger(__name__)


def build_task(config: JobConfig) -> Task:
    return CausalLM(config.model, config.training, config.parallelism)


def build_model(config: JobConfig, task: Task, mesh: Mesh, plan: BatchPlan) -> ShardedModel:
    """This rank's part of the model, with storage but no weights. It needs no collective."""
    how = Transforms(
        training=config.training,
        parallelism=config.parallelism,
        recompute=config.activation_checkpoint,
        offload=config.activation_offload,
        float8=config.float8 if config.uses_float8 else None,
    )
    assembly = task.assemble(mesh)
    parameters = sum(parameter.numel() for parameter in assembly.root.parameters())
    model = parallelize(assembly, mesh, plan, how)
    log_summary(config, mesh, plan, parameters)
    if config.model.print_after_conversion:
        logger.info("%s", assembly.root)
    return model


def build_trainer(
    config: JobConfig,
    world: World,
    task: Task,
    source: tuple[Checkpointer, Start] | None = None,
) -> Trainer:
    """A trainer at step 0, or at the checkpoint that `source` names."""
    if config.training.deterministic:
        _make_deterministic()
    resumed = Resumed.of(source[1] if source else None, config.checkpoint)
    layout = resolve_layout(config.parallelism, world.size)
    plan = plan_batch(config.training, config.parallelism, layout, resumed.global_rows)
    mesh = Mesh(layout, world.device)
    world.watch(mesh.groups)
    # First, so that data loads while the model is built, and a fault in it shows early.
    feed = Feed(task, plan, world, mesh, resumed.data, config.training)
    try:
        model = world.together(lambda: build_model(config, task, mesh, plan))
        optimizer = Adam(model.parameters, config.optimizer)
        _set_weights(model, optimizer, task, world, source, resumed)
    except BaseException:
        feed.close()
        raise
    guard = StepGuard(config.training, world.device, resumed.guard)
    return Trainer(config, world, model, optimizer, guard, feed, resumed.progress, plan.global_rows)


def _set_weights(
    model: ShardedModel,
    optimizer: Adam,
    task: Task,
    world: World,
    source: tuple[Checkpointer, Start] | None,
    resumed: Resumed,
) -> None:
    tensors = {"model": model.tensors()}
    if source is None:
        weights = task.initial_weights(list(tensors["model"]), world.device)
        world.together(lambda: model.set_weights(weights))
        return
    checkpointer, start = source
    if resumed.has_optimizer:
        tensors["optimizer"] = optimizer.tensors()
    # Weights to start from may lack the rows of ids that the tokenizer has added.
    checkpointer.load(start, tensors, task.growable() if start.state is None else ())


def _make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False

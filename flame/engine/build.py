"""Building a task, its sharded model and its trainer from a job's config: the only wiring."""

import logging
import os
import shlex
from typing import cast

import torch

from flame.checkpoint.checkpointer import Checkpointer
from flame.checkpoint.frozen import row_names
from flame.checkpoint.start import Start
from flame.config.layout import BatchPlan, Layout, plan_batch, resolve_layout
from flame.config.schema import JobConfig
from flame.config.skips import Skips
from flame.data.tokenizers import files as tokenizer_files
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.engine.dataloader import DataLoader
from flame.engine.divergence import build_detector
from flame.engine.lora import WithAdapters, choose_rows
from flame.engine.state import Resumed
from flame.engine.task import Task, TaskModel
from flame.engine.task_definition import definition_of
from flame.engine.trainer import Trainer
from flame.engine.weights import load_weights, set_initial_weights
from flame.engine.world import World
from flame.errors import UserError
from flame.log import ONCE_A_RUN
from flame.models.build import stored_names
from flame.models.libraries import import_custom
from flame.models.plan import ModelPlan
from flame.optim.groups import parameter_groups, require_matches
from flame.optim.guard import StepGuard
from flame.optim.optimizer import build_optimizer
from flame.parallel.apply import Transforms, parallelize
from flame.parallel.mesh import Mesh
from flame.parallel.precision import Precision, gpus_without_bfloat16
from flame.parallel.sharded import ShardedModel
from flame.run_folder import JOB_FILE
from flame.torch_compat import cpu_has_bfloat16

logger = logging.getLogger(__name__)
# For the line about the steps, which a command that trains none switches off.
steps_logger = logger.getChild("steps")

PARALLELISM_NAMES = {
    "replicate": "replicated data parallelism",
    "shard": "sharded data parallelism (FSDP)",
    **{axis: f"{axis} parallelism" for axis in ("context", "tensor", "pipeline", "expert")},
}
WEIGHT_BYTES = 4
# Tensors of a weight's size, by optimizer: the weight, its gradient and the optimizer's state.
COPIES = {"AdamW": 4, "Adam": 4, "Muon": 3}


def share_tokenizer(config: JobConfig, world: World) -> None:
    """Have rank 0 fetch a tokenizer from the hub, and hand its files to the other ranks.

    All ranks call this together. Each load would cost several calls of the hub's API.
    """
    path = config.model.tokenizer_path or ""

    def fetch() -> tokenizer_files.Files | None:
        if not tokenizer_files.is_on_hub(path):
            return None
        load_tokenizer(path, config.model.trust_remote_code)
        return tokenizer_files.cached_files(path)

    tokenises = "record_stream" in definition_of(config.job.task).features
    if world.size > 1 and tokenises and (files := world.from_first(fetch)):
        tokenizer_files.keep_copy(path, files)


def build_task(config: JobConfig) -> Task:
    """The job's task, with LoRA's adapters around its model if the job asks for them."""
    if config.experimental.custom_model_path:
        import_custom(config.experimental.custom_model_path)
    task = definition_of(config.job.task).build(config)
    if config.lora.rank:
        task.model = cast(TaskModel, WithAdapters(task.model, config.lora, config.training.seed))
    return task


def build_model(
    config: JobConfig, task: Task, plan: ModelPlan, mesh: Mesh, batch: BatchPlan
) -> ShardedModel:
    """This rank's share of the model, with storage but no weights. No tensor is exchanged."""
    how = Transforms(
        training=config.training,
        parallelism=config.parallelism,
        recompute=config.activation_checkpoint,
        offload=config.activation_offload,
        float8=config.float8 if config.uses_float8 else None,
    )
    unsharded = task.model.build_parts(plan, mesh)
    names = stored_names(unsharded.root)
    trained = [names[name] for name, p in unsharded.root.named_parameters() if p.requires_grad]
    trained = [row_names(name)[0] if name in unsharded.row_widths else name for name in trained]
    require_matches(config.optimizer, trained)
    parameters = sum(parameter.numel() for parameter in unsharded.root.parameters())
    model = parallelize(unsharded, plan, mesh, batch, how)
    _log_model(config, mesh, parameters, plan)
    if not config.stage.name:  # The stages' steps have been listed already.
        _log_steps(config.training.steps, batch.global_rows, task.data.row_tokens)
    if config.model.print_after_conversion:
        logger.info("%s", unsharded.root)
    return model


def _log_model(config: JobConfig, mesh: Mesh, parameters: int, plan: ModelPlan) -> None:
    """Log the model's size and precision, its kernels, and how it is laid out over the ranks."""
    training, layout, device = config.training, mesh.layout, mesh.device
    precision = str(Precision.of(training, device).compute).removeprefix("torch.")
    features = {"float8": config.uses_float8, "compiled": training.compile}
    described = ", ".join([precision, *(name for name, is_on in features.items() if is_on)])
    logger.info("Model: %s parameters, %s.", f"{parameters:,}", described)
    is_unset = training.mixed_precision_param == "auto"
    if device.type == "cpu" and is_unset and cpu_has_bfloat16():
        logger.info(
            "This CPU has bfloat16 units: training.mixed_precision_param bfloat16 trains a larger "
            "model about 1.5 times as fast, with coarser rounding.",
            extra=ONCE_A_RUN,
        )
    if is_unset and gpus_without_bfloat16:
        logger.info("A %s has no bfloat16, so compute is float32.", min(gpus_without_bfloat16))
    if plan.kernel_names:
        logger.info("Kernels: %s.", plan.kernel_names)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    logger.info("Ranks: %d on %s%s.", layout.world_size, hardware, _in_words(layout))


def _in_words(layout: Layout) -> str:
    """The kinds of parallelism in use, as the end of a sentence."""
    sizes = {name: getattr(layout, axis) for axis, name in PARALLELISM_NAMES.items()}
    used = [f"{size}-way {name}" for name, size in sizes.items() if size > 1]
    return f", with {' and '.join(used)}" if used else ""


def _log_steps(steps: int, rows: int, row_tokens: int | None) -> None:
    """Log the number of steps and their size, in tokens if the task's rows have a fixed length."""
    if row_tokens is None:
        steps_logger.info("Length: %s steps of %d rows each.", f"{steps:,}", rows)
        return
    tokens = rows * row_tokens
    message = "Length: %s steps of %s tokens each (%d x %d), %s tokens in all."
    steps_logger.info(message, f"{steps:,}", f"{tokens:,}", rows, row_tokens, f"{tokens * steps:,}")


def build_trainer(
    config: JobConfig,
    world: World,
    task: Task,
    source: tuple[Checkpointer, Start] | None = None,
) -> Trainer:
    """A trainer at step 0, or at the checkpoint that `source` names."""
    if config.training.deterministic:
        _make_deterministic()
    resumed = Resumed.of(source[1] if source else None)
    layout = resolve_layout(config.parallelism, world.size)
    batch = plan_batch(config.training, config.parallelism, layout, resumed.global_rows)
    world.together(lambda: check_capacity(task, config, layout, world.device))
    mesh = world.mesh(layout)
    if resumed.task is not None:
        task.model.restore(resumed.task)
    task.prepare(world)
    if isinstance(task.model, WithAdapters):
        task.model.row_ids = world.from_first(
            lambda: choose_rows(task, source[1] if source else None)
        )
    # First, so that data loads while the model is built, and a fault in it shows early.
    skips = Skips.of(config.training.skip_batches)
    dataloader = DataLoader(
        task, batch, world, mesh, resumed.data, config.training, skips, resumed.progress.step
    )
    try:
        plan = task.model.plan(world, mesh, batch.microstep_rows // batch.pipeline_microbatches)
        model = world.together(lambda: build_model(config, task, plan, mesh, batch))
        world.watch(mesh.groups)  # A model may have added some.
        roles = task.model.parameter_roles()
        groups = parameter_groups(
            model.parameters, config.optimizer, roles.hidden_matrices, roles.lr_scales, roles.scales
        )
        optimizer = world.together(lambda: build_optimizer(groups, config.optimizer))
        dtype = Precision.of(config.training, mesh.device).compute
        optimizer.connect(mesh.part_group, mesh.device, dtype)
        if source is None:
            set_initial_weights(model, task, world)
        else:
            load_weights(model, optimizer if resumed.has_optimizer else None, task, world, source)
    except BaseException:
        dataloader.close()
        raise
    guard = StepGuard(config.training, world.device, resumed.guard, _show_rows(config, batch))
    detector = build_detector(config, task, batch.global_rows, source[1] if source else None)
    guard.on_step = detector.observe
    return Trainer(
        config,
        world,
        task,
        model,
        optimizer,
        guard,
        dataloader,
        resumed.progress,
        batch.global_rows,
        detector,
    )


def _show_rows(config: JobConfig, batch: BatchPlan) -> str | None:
    """The command that prints this run's rows, for the message about a skipped step."""
    if "packing" not in definition_of(config.job.task).features:
        return None
    recipe = shlex.quote(os.path.join(config.job.dump_folder, JOB_FILE))
    # That command has no ranks to derive it from.
    rows = f" --training.global_batch_size {batch.global_rows}"
    return f"flame data show --job.config_file {recipe}" + rows * (
        not config.training.global_batch_size
    )


def _make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False


class TooLarge(UserError, MemoryError):
    """The model cannot fit in memory. A benchmark reports it as any other lack of memory."""


def check_capacity(task: Task, config: JobConfig, layout: Layout, device: torch.device) -> None:
    """Refuse a model that cannot fit, before minutes are spent on finding that out.

    The bound is a lower one: float32 weights, gradients and optimizer state, evenly sharded.
    """
    parameters = task.model.parameter_count()
    is_frozen = task.model.saves_frozen_once or not definition_of(
        config.job.task
    ).trains_most_weights(config)
    copies = 1 if is_frozen else COPIES.get(config.optimizer.name, 2)
    teacher = task.model.teacher_parameter_count()
    frozen_bytes = teacher and teacher * Precision.of(config.training, device).compute.itemsize
    whole = parameters * WEIGHT_BYTES * copies + frozen_bytes
    needed = whole * layout.replicate / layout.world_size
    if device.type == "cuda" and not config.training.enable_cpu_offload:
        room, place = torch.cuda.get_device_properties(device).total_memory, "each GPU"
    else:
        room, place = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine"
        needed *= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if needed > room:
        what = "weights" if is_frozen else "weights, gradients and optimizer state"
        what += f" and the {teacher:,} weights of distill.teacher" * bool(teacher)
        raise TooLarge(
            f"The model has {parameters:,} parameters. Their {what} alone need "
            f"{needed / 2**30:,.1f} GiB of memory on {place}, which has {room / 2**30:,.1f} GiB. "
            "Choose a smaller model, or shard it over more GPUs or nodes: `flame plan` lists the "
            "layouts that fit."
        )

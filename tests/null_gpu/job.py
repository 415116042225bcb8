"""A job's first steps on the null GPU, each start in forked ranks."""

import faulthandler
import logging
import multiprocessing
import os
from dataclasses import replace
from unittest.mock import Mock

import torch

from flame.config.aliases import LENGTH_KEYS
from flame.config.keys import SECTIONS
from flame.dtensors import local
from flame.engine import run
from flame.engine.saving import Saver
from tests.null_gpu.peers import pretend_peers
from tests.null_gpu.routing import route_unevenly
from tests.null_gpu.stand_ins import stand_in
from tests.null_gpu.watch import watch_steps
from tests.support.ranks import run_ranks

FIRST_STEPS, RESUMED_STEPS = 3, 2
# What a stage may set that would reach outside of the scratch folder.
REACHING_OUT = (
    "metrics.enable_wandb",
    "metrics.save_tb_folder",
    "profiling.",
    "video.cache_folder",
)
LARGEST_SAVE_GIB = 2

logger = logging.getLogger("flame.rehearsal")


def on_forked_ranks(ranks, function, *args, **options):
    """The imports have started CUDA. A real GPU would not survive a fork, but this one does."""
    faulthandler.enable()  # Host code that reads the device's memory ends in a segmentation fault.
    torch.cuda._is_in_bad_fork = lambda: False
    fork = multiprocessing.get_context("fork")
    return run_ranks(ranks, function, *args, init_group=False, on_gpu=True, context=fork, **options)


def in_scratch(config, folder):
    """The job cut to a few steps, with all that it writes in `folder`.

    A real run that found these zeros as its checkpoint or its cache would train on from them.
    """
    if config.job.task == "flow_matching":
        video = config.section(SECTIONS["video"])
        config = config.with_section(replace(video, cache_folder=str(folder / "video")))
    return replace(
        config,
        job=replace(config.job, dump_folder=str(folder)),
        training=replace(
            config.training, steps=FIRST_STEPS + RESUMED_STEPS, tokens=None, epochs=None
        ),
        stages=tuple(_cut(stage, index == 0) for index, stage in enumerate(config.stages)),
        checkpoint=replace(
            config.checkpoint, folder="checkpoint", load_step=-1, create_seed_checkpoint=False
        ),
        metrics=replace(config.metrics, enable_wandb=False, save_tb_folder="tb"),
        profiling=type(config.profiling)(),
    )


def _cut(stage, is_first):
    dropped = (*LENGTH_KEYS, *REACHING_OUT)
    changes = {key: value for key, value in stage.changes.items() if not key.startswith(dropped)}
    steps = FIRST_STEPS + RESUMED_STEPS * is_first
    return replace(stage, changes=changes | {"training.steps": steps})


def one_start(config, stop_at_step=None, size=1, rank=0):
    """Train as one rank, and return what each step did. With a `size`, the others are pretended."""
    stand_in()
    route_unevenly()
    if size > 1:
        os.environ["LOCAL_RANK"] = "0"
        pretend_peers(size, rank)
    if rank:  # Rank 0 would deal out the rows.
        run.Validator = lambda *_, **__: Mock(is_due=lambda step: False, is_due_at_start=False)
    _save_what_is_small()

    def finish(trainer, saver):
        # An export needs every rank's shards.
        if stop_at_step is None and size == 1:
            saver.export(trainer)

    run._finish = finish
    steps = watch_steps()
    training = replace(config.training, stop_at_step=stop_at_step)
    run.run_job(replace(config, training=training), lambda: False)
    return steps


def _save_what_is_small():
    save = Saver.save

    def save_if_small(saver, trainer):
        state = [*trainer.model.tensors().values(), *trainer.optimizer.tensors().values()]
        gib = sum(local(tensor).nbytes for tensor in state) / 2**30
        if gib <= LARGEST_SAVE_GIB:
            return save(saver, trainer)
        logger.info("No checkpoint is rehearsed: it would write %.1f GiB of zeros.", gib)

    Saver.save = save_if_small

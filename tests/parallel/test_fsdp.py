from contextlib import closing

import torch

from tests.models.architectures import STOCK
from tests.support.jobs import make_trainer, tiny_job
from tests.support.ranks import run_ranks


def dtypes_entering_blocks(argv):
    trainer, seen = make_trainer(argv), []
    for block in trainer.model.stages[0].model.backbone.layers:
        block.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
    with closing(trainer.dataloader):
        list(trainer.steps(1))
    return seen


def test_mambas_float32_residual_survives_mixed_precision(tmp_path):
    sizes = {"training__seq_len": 8, "training__global_batch_size": 1}
    argv = tiny_job(tmp_path, STOCK["mamba2"], training__mixed_precision_param="bfloat16", **sizes)
    first, *later = run_ranks(1, dtypes_entering_blocks, argv, init_group=False)[0]
    assert (first, set(later)) == (torch.bfloat16, {torch.float32})

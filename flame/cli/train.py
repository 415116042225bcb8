"""`flame train`: check the config, then launch the ranks."""

import argparse

from flame.config.loading import load_config
from flame.config.writing import dry_run_toml
from flame.engine.held_out import check_no_overlap
from flame.engine.preflight import check_local_data, log_notices, log_verdict, preflight
from flame.launch.cluster import Cluster
from flame.launch.launcher import TRAINING_MODULE, describe_launch, launch, world_size
from flame.redaction import redact

DESCRIPTION = """Check the config, launch the ranks, train and export.
Reads NNODE, NGPU, LOG_RANK, MASTER_ADDR, MASTER_PORT and NODE_RANK, or else the variables of
PyTorchJob, torchrun, SkyPilot, RunPod or srun."""


def main(argv: list[str]) -> int:
    config = load_config(argv, argparse.ArgumentParser(prog="flame train", description=DESCRIPTION))
    plan = preflight(config, world_size(), with_flops=config.job.dry_run)
    # Many nodes would each list the same files.
    if config.job.dry_run or Cluster.from_environment().nodes == 1:
        check_local_data(plan)
    if config.job.dry_run:
        from flame.engine.passes import log_local_passes  # A launch need not wait for the readers.

        check_no_overlap(plan, with_remote=False)
        log_notices(plan)
        command = redact(describe_launch(TRAINING_MODULE, argv))
        print(f"{dry_run_toml(config)}\n{command}", flush=True)
        log_local_passes(plan)
        log_verdict(plan)
        return 0
    return launch(config, TRAINING_MODULE, argv, training=True)

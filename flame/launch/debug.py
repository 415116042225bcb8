"""Making one rank wait for a debugger."""

import dataclasses
import logging
import os
import socket

from flame.config.launch import JobSection
from flame.config.schema import JobConfig
from flame.errors import UserError

# Whoever reaches the port can run code, so it is never opened to the network.
LOOPBACK = "127.0.0.1"
A_DAY = 24 * 60 * 60

logger = logging.getLogger(__name__)


def check_debug_rank(job: JobSection, world_size: int) -> None:
    if job.debug_rank is not None and job.debug_rank >= world_size:
        raise UserError(
            f"job.debug_rank is {job.debug_rank}, but the ranks are 0 to {world_size - 1}. "
            "Choose one of them."
        )


def patient_timeouts(config: JobConfig, world_size: int) -> JobConfig:
    """Under a debugger, a rank that stands still is not hung."""
    check_debug_rank(config.job, world_size)
    if config.job.debug_rank is None:
        return config
    comm = dataclasses.replace(
        config.comm,
        init_timeout_seconds=A_DAY,
        train_timeout_seconds=A_DAY,
        host_timeout_seconds=A_DAY,
    )
    return dataclasses.replace(config, comm=comm)


def wait_for_debugger(job: JobSection, rank: int) -> None:
    if job.debug_rank is None:
        return
    logger.info(
        "Rank %d waits for a debugger on %s:%d. The comm timeouts are raised to a day.",
        job.debug_rank,
        LOOPBACK,
        job.debug_port,
    )
    if job.debug_rank != rank:
        return
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    try:
        import debugpy
    except ImportError:
        raise UserError("job.debug_rank needs debugpy. Run: pip install debugpy") from None
    # Otherwise each compile worker would wait for a debugger of its own.
    debugpy.configure(subProcess=False)
    try:
        debugpy.listen((LOOPBACK, job.debug_port))
    except RuntimeError as error:
        raise UserError(
            f"debugpy cannot listen on port {job.debug_port} of {socket.gethostname()} ({error}). "
            "Choose another job.debug_port."
        ) from None
    debugpy.wait_for_client()

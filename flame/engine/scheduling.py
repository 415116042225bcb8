"""How the operating system schedules ranks that share a few CPU cores."""

import contextlib
import os


def calm_gloo_threads() -> None:
    """Call before any group is made, so that gloo's threads inherit the policy.

    Woken, such a thread takes the core from the thread whose lock it needs, and then spins.
    Linux's batch policy lets the running thread go on.
    """
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

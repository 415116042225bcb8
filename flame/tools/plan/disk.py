"""An estimate of the most disk space that a run's checkpoints and its export will take."""

from collections.abc import Sequence
from dataclasses import dataclass

from flame.config.schema import JobConfig
from flame.engine.disk import most_checkpoints
from flame.families.shape import Shape
from flame.tools.plan.job import FLOAT32, GIB


@dataclass(frozen=True)
class Disk:
    """What is on disk at the fullest moment: the kept checkpoints, and one being written."""

    checkpoint_bytes: int
    # Saved at checkpoint.interval and not yet pruned.
    kept: int
    milestones: int
    # The steps with a stage's lowest held-out loss.
    best: int
    export_bytes: int

    @property
    def total(self) -> int:
        count = self.kept + self.milestones + self.best + 1
        return count * self.checkpoint_bytes + self.export_bytes

    def describe(self) -> str:
        one, export = self.checkpoint_bytes / GIB, self.export_bytes / GIB
        parts = f"{self.kept:,} kept + {self.milestones:,} milestones"
        parts += f" + {self.best:,} best validated" * bool(self.best) + " + 1 being written"
        return (
            f"Disk: up to {self.total / GIB:,.1f} GiB, from {one:,.1f} a checkpoint x ({parts}), "
            f"and {export:,.1f} for the export."
        )


def estimate_disk(jobs: Sequence[JobConfig], shape: Shape, step_seconds: Sequence[float]) -> Disk:
    """Return the disk use of a run whose stages are `jobs`.

    `step_seconds` has each stage's time for a step, to count saves at an interval in seconds.
    """
    last = jobs[-1]
    export = shape.parameters * (FLOAT32 if last.checkpoint.export_dtype == "float32" else 2)
    if not last.checkpoint.enable_checkpoint:  # The weights pass through a checkpoint's files.
        return Disk(shape.parameters * FLOAT32, 0, 0, 0, export)
    # A weight and Adam's two moments. Muon has one for the blocks' matrices.
    values = 3 * shape.parameters
    if last.optimizer.name == "Muon":
        values -= (shape.layers + shape.mtp_layers) * shape.block_parameters
    kept, milestones, best = most_checkpoints(jobs, step_seconds)
    return Disk(values * FLOAT32, kept, milestones, best, export)

"""What the engine trains: a task, which is a model and its data.

The model returns the *sum* of a batch's losses, and the batch says how many terms that sum has (its
weight). The engine divides by the weight of the whole step, so no layout can change the mean.

`engine/build.py` calls the two halves in this order, once for each stage:

1. The counts of parameters, to refuse a model that cannot fit; on a resume, `model.restore`.
2. `Task.prepare`; under LoRA, `Task.rows_to_train` on rank 0.
3. `data.plan` on rank 0 and `data.open_stream`, so that rows load while the model is built.
4. `model.plan`, which checks the model and chooses its path, and then `model.build_parts`.
5. `model.parameter_roles`, for the optimizer.
6. `model.require_learnable`; then `model.initial_weights` and `model.untrained`, or a checkpoint.
7. With validation.tasks, `model.packed_forward`.

Each step then calls `model.host_inputs` and `model.flops`, each validation `Task.write_samples`,
and each save `model.state`, `model.shape` and `model.model_fields`. `model.store_assets` fills the
run's folder as a stage begins, and only `flame verify` and `flame bench` call `model.reference`.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from flame.checkpoint.start import Start
from flame.config.keys import SPECIAL_TOKENS
from flame.data.task_data import TaskData
from flame.engine.world import World
from flame.models.plan import ModelPlan, UnshardedModel
from flame.models.weights.pretrained import Readers
from flame.optim.groups import Scale
from flame.parallel.mesh import Mesh
from flame.parallel.sharded import ShardedModel

# Makes a context in which the model's forward keeps the documents of a row apart.
PackedForward = Callable[[], AbstractContextManager[Any]]


class StoppedEarly(Exception):
    """All ranks leave `Task.prepare` on request. The message says what has been kept."""


@dataclass(frozen=True)
class ParameterRoles:
    """What the optimizer and the loading of weights need to know of a model's parameters."""

    # The stored names of the matrices that blocks multiply by, which Muon updates.
    hidden_matrices: Collection[str]
    # Those of the tensors with a row for each token id. Weights to start from may have fewer rows.
    growable: Collection[str] = ()
    # Multiples of the learning rate, by module. A parameter takes its innermost module's.
    lr_scales: Mapping[str, float] | None = None
    # By stored name: each parameter's role, and what [scaling] does to its training.
    scales: Mapping[str, Scale] | None = None


class TaskModel(Protocol):
    """The half of a task that computes the loss.

    Its forward gets a batch's arrays by name: each as a tensor, or if ragged as a list of them.
    """

    # Whether most weights never change, so that a run saves them once and not at each step.
    saves_frozen_once: bool = False

    def parameter_count(self) -> int:
        """The number of parameters, or a lower bound. Nothing large is built yet."""

    def teacher_parameter_count(self) -> int:
        """The number of parameters of a frozen model that is held beside it."""
        return 0

    def restore(self, state: dict[str, Any]) -> None:
        """Restore what the method `state` saved, before `plan`. Older checkpoints give {}."""
        return

    def plan(self, world: World, mesh: Mesh, rows: int | None) -> ModelPlan:
        """Collective: refuse a mesh that the model cannot train on, and else choose how it will.

        Kernels are timed for microbatches of `rows`. With None, the plan only checks a later stage.
        """
        return ModelPlan()

    def build_parts(self, plan: ModelPlan, mesh: Mesh) -> UnshardedModel:
        """This rank's parts of the model, as the plan has them."""
        return self.reference()

    def reference(self) -> UnshardedModel:
        """The library's model through its own forward, in one part, to check layouts against."""

    def parameter_roles(self) -> ParameterRoles:
        """Which parameters get special treatment. It is asked once the model is built."""

    def initial_weights(
        self, wanted: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the `wanted` tensors whole, by stored name, the same on every layout."""

    def untrained(self) -> Readers:
        """Readers of a base model's other tensors, such as a vision tower's.

        The export keeps them as they are. They are known once `initial_weights` has run.
        """
        return {}

    def require_learnable(self, root: Any, start: Start | None) -> None:
        """Refuse a job that frozen weights make unlearnable, as new tokens are under LoRA.

        `root` is the built model, and `start` the checkpoint that its weights come from, if any.
        """
        return

    def packed_forward(self, world: World, mesh: Mesh, model: ShardedModel) -> PackedForward | None:
        """Collective: how to give the built model packed rows, or None if it cannot take them."""
        return None

    def host_inputs(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """More inputs for these rows, with an entry a row, that stay on the host."""
        return {}

    def flops(self, arrays: dict[str, np.ndarray]) -> float | None:
        """The FLOPs of the forward and backward pass over these rows, or None if unknown."""
        return None

    def matrix_parameters(self) -> int | None:
        """The number of weights that each token is multiplied by, or None if unknown."""
        return None

    def state(self) -> dict[str, Any]:
        """What a checkpoint keeps for the task, in JSON's types."""
        return {}

    def shape(self) -> dict[str, Any]:
        """The sizes and settings that a resumed run cannot change, in JSON's types.

        Under model.special_tokens it lists any tokens that were added, and a run may add more.
        """

    def model_fields(self) -> dict[str, Any]:
        """The model's whole config, to tell what a resumed run has changed."""

    def store_assets(self, folder: Path) -> None:
        """Write what an export needs besides the weights, such as config and tokenizer."""


def changed_sizes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The entries of a model's `shape` that differ, except those that adding tokens changes."""
    adds_tokens = len(now.get(SPECIAL_TOKENS, ())) > len(before.get(SPECIAL_TOKENS, ()))
    growing = (SPECIAL_TOKENS, "vocab_size", "parameters") if adds_tokens else ()
    return [n for n in now if n not in growing and json.dumps(before.get(n)) != json.dumps(now[n])]


@dataclass
class Task:
    """A model and its data. A subclass adds the work that needs both."""

    model: TaskModel
    data: TaskData

    def prepare(self, world: World) -> None:
        """Collective: work that the ranks share before data is read and the model is built."""

    def rows_to_train(self, start: Start | None) -> set[int]:
        """The token ids whose rows of the embedding and the head train beside LoRA's adapters.

        `start` is the checkpoint that the weights come from, if any. Its own such ids train too.
        """
        return set()

    def write_samples(self, model: ShardedModel, world: World, step: int, run: Path) -> None:
        """Collective: at each validation, save what the model makes in the run's folder."""

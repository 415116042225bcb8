"""Distillation: a student whose every microbatch a teacher has seen first."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flame.config.distill import TEACHER
from flame.config.schema import JobConfig
from flame.engine.world import World
from flame.errors import UserError
from flame.kernels.selection import select_distilled_loss
from flame.log import quietly
from flame.models.check.teacher import naming_teacher, teacher_job
from flame.models.plan import ModelPlan, UnshardedModel
from flame.models.reports import with_term
from flame.parallel.mesh import Mesh
from flame.parallel.precision import Precision
from flame.tasks.text.model import CausalLM
from flame.tasks.text.teacher import Teacher
from flame.torch_compat import allow_compiled_variants

logger = logging.getLogger(__name__)

TEACHER_KL = "teacher_kl"
# A teacher of the student's type adds its blocks' graphs to the same functions.
COMPILED_VARIANTS = 24


class WithTeacher:
    """A TaskModel that adds a teacher to a language model, and leaves the rest to that one."""

    def __init__(self, student: CausalLM, job: JobConfig) -> None:
        self._student, self._job = student, job
        with naming_teacher(job), quietly():
            self._teacher = Teacher(teacher_job(job), student.tokenizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._student, name)

    def teacher_parameter_count(self) -> int:
        with naming_teacher(self._job):
            return self._teacher.parameter_count()

    def plan(self, world: World, mesh: Mesh, rows: int | None) -> ModelPlan:
        plan, distill = self._student.plan(world, mesh, rows), self._job.distill
        if plan.fused_loss is None:
            raise UserError(
                f"This {self._student.config.model_type} model cannot learn from {TEACHER}: its "
                "loss is more than the cross-entropy of a linear head. Choose another student."
            )
        with naming_teacher(self._job), quietly():
            # Its attention is not timed, since the kernel that wins is switched on for all.
            self._teacher_plan = self._teacher.plan(world, mesh, None)
        self._trains = rows is not None
        self._cuts_alike = _cut(plan, mesh) == _cut(self._teacher_plan, mesh)
        has_own_tokens = mesh.layout.tensor > 1 and self._job.parallelism.disable_loss_parallel
        if has_own_tokens and not self._cuts_alike:
            raise UserError(
                f"{TEACHER} and the student share a row's tokens out among the ranks in different "
                "ways. Switch parallelism.disable_loss_parallel off."
            )
        blend = distill.weight, distill.temperature, self._teacher.ids
        dtype = Precision.of(self._job.training, mesh.device).compute
        self._loss = world.together(
            partial(select_distilled_loss, plan.fused_loss, *blend, dtype, mesh.device)
        )
        return replace(plan, fused_loss=self._loss)

    def build_parts(self, plan: ModelPlan, mesh: Mesh) -> UnshardedModel:
        model: Any = self._student.build_parts(plan, mesh)
        if not self._trains:
            return model
        count, kernels = self._teacher.parameter_count(), self._teacher_plan.kernel_names
        name = self._job.distill.teacher
        logger.info("Teacher: %s, %s parameters, with %s.", name, f"{count:,}", kernels)
        if self._job.training.compile:
            allow_compiled_variants(COMPILED_VARIANTS)
        head_rows = len(model.root.get_output_embeddings().weight)
        with naming_teacher(self._job):
            self._teacher.load(self._teacher_plan, mesh, head_rows)
        (part,) = model.parts.values()
        model.scalars[TEACHER_KL] = 0.0
        part.module.register_forward_pre_hook(partial(self._teach, part.decoder), with_kwargs=True)
        part.module.register_forward_hook(partial(self._record, model.scalars))
        return model

    def _teach(self, decoder: Any, module: nn.Module, args: Any, batch: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():  # Validation needs no teacher.
            return
        targets = self._teacher.predict(batch)
        if not self._cuts_alike and decoder.context_split.group:
            whole = self._teacher.part.decoder.context_split.whole(targets.hidden)
            rows = 1 if getattr(decoder, "own_kernels", False) else len(batch["labels"])
            own = decoder.context_split.own(whole.reshape(rows, -1, whole.shape[-1]))
            targets = targets._replace(hidden=own)
        self._loss.targets = targets

    def _record(self, scalars: dict[str, Any], module: nn.Module, args: Any, loss: Tensor) -> None:
        if torch.is_grad_enabled():  # The fused loss has put it into the gradient already.
            with_term(loss, scalars, TEACHER_KL, self._loss.divergence, 0)

    def host_inputs(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._student.host_inputs(arrays) | self._teacher.host_inputs(arrays)

    def flops(self, arrays: dict[str, np.ndarray]) -> float | None:
        student, teacher = self._student.flops(arrays), self._teacher.flops(arrays)
        # A forward pass is a third of the work of both passes.
        return student + teacher / 3 if student and teacher else None


def _cut(plan: ModelPlan, mesh: Mesh) -> tuple[bool, str | None]:
    """What decides which tokens a rank holds: whether rows are joined first, and the method."""
    joins_rows = plan.forward == "described" and plan.family.own_kernels
    return joins_rows, plan.context_method if mesh.context is not None else None

"""The model of a user's task, and the sum of its losses."""

import copy
import json
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PreTrainedModel

from flame.config.schema import JobConfig
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.engine.task import ParameterRoles, TaskModel
from flame.errors import UserError
from flame.export.assets import AS_STORED
from flame.export.config_files import save_portable_config
from flame.families.model_config import read_model_fields
from flame.models import vocabulary
from flame.models.assets import write_assets
from flame.models.build import check_overrides, hidden_matrices, matrices_on_meta
from flame.models.check.probes import fill_for_probing
from flame.models.plan import UnshardedModel, in_one_part
from flame.models.reports import Reporting, collecting
from flame.models.weights.initial import initial_weights
from flame.models.weights.pretrained import open_available
from flame.plugins import describe
from flame.seeds import seeded
from flame.tasks.custom.data import IS_REAL, ExampleData


class RowLosses(nn.Module):
    """Runs the user's loss on a batch, and returns its sum over the real rows."""

    def __init__(self, model: PreTrainedModel, task: Any) -> None:
        super().__init__()
        self.model, self._loss = model, task.loss

    def forward(self, **batch: Tensor) -> Tensor:
        is_real = batch.pop(IS_REAL)
        losses = self._loss(self.model, batch)
        if losses.shape != is_real.shape:
            raise UserError(
                f"The task's loss has shape {list(losses.shape)}. It must be one number for each "
                'row, as reduction="none" gives.'
            )
        return (losses.float() * is_real).sum()


class CustomModel(TaskModel):
    """The transformers model that a user's task builds, trained on that task's loss."""

    def __init__(self, users_class: Any, job: JobConfig) -> None:
        self._model, self._training = job.model, job.training
        self._tokenizer = load_tokenizer(
            job.model.tokenizer_path or "", job.model.trust_remote_code
        )
        try:
            self._config = AutoConfig.for_model(**read_model_fields(job.model))
        except ValueError as error:
            raise UserError(f"{job.model.config}: {str(error)[:300]}") from error
        check_overrides(job.model.overrides, type(self._config))
        vocabulary.fit_to_tokenizer(self._config, self._tokenizer)
        self._task = users_class(job, self._tokenizer)
        self.data = ExampleData(job.training, self._tokenizer, self._task.encode)

    def _build(self) -> PreTrainedModel:
        with matrices_on_meta(), seeded(self._training.seed):
            model = self._task.model(copy.deepcopy(self._config))
        if not isinstance(model, PreTrainedModel):
            raise UserError("The task's model method must return a transformers PreTrainedModel.")
        vocabulary.free_padding_rows(model)
        return model.float().train()

    @cached_property
    def _meta_model(self) -> PreTrainedModel:
        return self._build()

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._meta_model.parameters())

    def reference(self) -> UnshardedModel:
        root, scalars = self._build(), dict[str, Any]()
        names = self._reported_names()
        module = Reporting(RowLosses(root, self._task), names, lambda rows: rows[IS_REAL], scalars)
        return in_one_part(root, module, scalars)

    def _reported_names(self) -> list[str]:
        """The names that the model reports, found by running one row on random weights.

        That also shows a fault in the task before step 1.
        """
        model, device = self._build(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
        fill_for_probing(model, device, torch.float32)
        row = {n: torch.from_numpy(a).to(device) for n, a in self.data.weightless_rows(1).items()}
        try:
            with collecting() as reports:
                RowLosses(model, self._task)(**row)
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"The task's loss fails on its first row: {describe(error)}") from error
        return sorted(reports)

    def initial_weights(
        self, wanted: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, Tensor]]:
        source = self._model.pretrained
        stored = open_available(source, type(self._meta_model)) if source else {}
        found = [name for name in wanted if name in stored]
        yield from vocabulary.fitted_weights(self._meta_model, stored, found, source)
        new = {name for name in wanted if name not in stored}
        yield from initial_weights(self._meta_model, new, self._training.seed, device)

    def parameter_roles(self) -> ParameterRoles:
        model = self._meta_model
        return ParameterRoles(hidden_matrices(model), vocabulary.vocabulary_tensors(model))

    def shape(self) -> dict[str, Any]:
        return {"model": type(self._meta_model).__name__}

    def model_fields(self) -> dict[str, Any]:
        return json.loads(self._meta_model.config.to_json_string(use_diff=False))

    def store_assets(self, folder: Path) -> None:
        config = copy.deepcopy(self._meta_model.config)
        config.architectures = [type(self._meta_model).__name__]
        write_assets(folder, config, self._tokenizer)
        save_portable_config(folder, config)
        (folder / AS_STORED).touch()

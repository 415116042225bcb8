"""A frozen teacher: a language model that is planned like any other, and only runs forward."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from flame.config.schema import JobConfig
from flame.data.tokenizers.tokenizer import Tokenizer
from flame.dtensors import fill
from flame.engine.world import World
from flame.families.model_config import read_model_fields
from flame.kernels.distillation import Targets
from flame.kernels.loss import FusedLoss
from flame.models.build import hf_config
from flame.models.check.teacher import check_ids
from flame.models.plan import ModelPlan, build_parts
from flame.models.vocabulary import fitted_weights, vocabulary_tensors, with_rows
from flame.parallel.apply import parallelize_frozen
from flame.parallel.mesh import Mesh
from flame.parallel.precision import Precision
from flame.tasks.text.model import CausalLM
from flame.torch_compat import forget_forward_passes, map_tensors


class _Listener(FusedLoss):
    """Stands in for a model's loss, and keeps what its logits would be made from."""

    targets: Targets | None = None

    def __call__(self, hidden: Tensor, weight: Tensor, *_: Any) -> Tensor:
        scaled = hidden if self.scale == 1 else hidden * self.scale
        self.targets = Targets(scaled, weight, self.softcap)
        return hidden.new_zeros((), dtype=torch.float32)


class Teacher(CausalLM):
    """The model of a `teacher_job`. Call `plan`, then `load`, and then `predict` for each batch."""

    def __init__(self, job: JobConfig, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._source = tokenizer, job.model.pretrained or ""
        super().__init__(job.model, job.training, job.parallelism, job.moe)
        # The ids that it predicts: the tokenizer's, without a vocabulary's padding.
        self.ids = min(tokenizer.vocab_size, self._declared_ids)
        text = self.config.get_text_config()
        text.update(self._own_special_ids)
        # It never drops anything, and dropout would rule out the fast attention kernels.
        rates = [name for name, value in text.to_dict().items() if type(value) is float]
        text.update({name: 0.0 for name in rates if re.search("dropout|pdrop", name)})

    def _read_model(self) -> tuple[Tokenizer, PretrainedConfig, dict[str, Any]]:
        fields = read_model_fields(self._model)
        config = hf_config(fields, self._model)
        # A student's config adopts the tokenizer's, but some forward passes go by these.
        names, text = ("bos_token_id", "eos_token_id"), config.get_text_config()
        self._own_special_ids = {name: getattr(text, name, None) for name in names}
        return self.tokenizer, config, fields

    def plan(self, world: World, mesh: Mesh, rows: int | None) -> ModelPlan:
        """Collective: check its ids and its files, and choose its path as for a student."""
        world.on_first(lambda: check_ids(self._model, self.tokenizer, self._declared_ids))
        plan = super().plan(world, mesh, rows)
        self._stored = world.together(lambda: self._open_pretrained(self._source))
        found = replace(plan.behaviour, router_weight=None, l2warp=False, reports=())
        if plan.fused_loss is None:
            return replace(plan, behaviour=replace(found, loss="logits"))
        listener = _Listener(scale=found.scale, softcap=found.softcap)
        return replace(plan, behaviour=found, fused_loss=listener)

    def load(self, plan: ModelPlan, mesh: Mesh, head_rows: int) -> None:
        """Build this rank's share, and read its weights. The student's head has `head_rows`."""
        root = self.build_model(plan.attention_name).eval().requires_grad_(False)
        dtype = Precision.of(self._training, mesh.device).compute
        # Tensor ranks must hold the same ids of both heads, however each model is padded.
        resized = vocabulary_tensors(root) if mesh.layout.tensor > 1 else set()
        for name, weight in root.named_parameters():
            shape = (head_rows, *weight.shape[1:]) if name in resized else weight.shape
            weight.data = weight.new_empty(shape, dtype=dtype)
        self._listener: Any = plan.fused_loss or _Listener()
        if plan.fused_loss is None:  # Only its own forward can make its logits.
            root.register_forward_hook(self._keep_logits)
        model = build_parts(plan, root, mesh.device)
        (self.part,) = model.parts.values()
        self.part.module.eval()
        tensors = parallelize_frozen(model, plan, mesh, self._training, self._parallelism)
        for name, whole in fitted_weights(self._meta_model, self._stored, tensors, self._source):
            if name in resized:
                whole = with_rows(whole, head_rows) if len(whole) < head_rows else whole[:head_rows]
            fill(tensors[name], whole)
        del self._stored  # The readers of a pickled model keep all of it mapped.

    def _keep_logits(self, root: nn.Module, args: Any, output: Any) -> None:
        # A model may ban an id by a logit of -inf, which would make the divergence NaN.
        self._listener.targets = Targets(output.logits.clamp(min=-1e9), None, None)

    @torch.no_grad()
    def predict(self, batch: dict[str, Any]) -> Targets:
        """Collective: run a microbatch up to the head, which stays gathered."""
        self.part.module(**map_tensors(torch.clone, batch))  # A model may change its inputs.
        forget_forward_passes(self.part.module)
        targets, self._listener.targets = self._listener.targets, None
        return targets

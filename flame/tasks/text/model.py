"""The language model of the text task: building it, its initial weights and its cost."""

import copy
import json
import logging
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel

from flame.checkpoint.start import Start
from flame.config.keys import SPECIAL_TOKENS
from flame.config.model import ModelConfig, MoeConfig
from flame.config.scaling import RoleSettings, ScalingConfig
from flame.config.schema import ParallelismConfig, TrainingConfig
from flame.data.stream.packer import longest_segment
from flame.data.task_data import RecordData
from flame.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from flame.engine.task import PackedForward, ParameterRoles, TaskModel
from flame.engine.world import World
from flame.families.family import FLA_FAMILIES, Family
from flame.families.model_config import read_model_fields
from flame.families.shape import LinearCost, Shape, is_described
from flame.log import ONCE_A_RUN
from flame.models import vocabulary
from flame.models.assets import TOKENIZER_DIGESTS, write_assets
from flame.models.balance import Balancer
from flame.models.build import build_on_meta, hf_config, hidden_matrices
from flame.models.check.copies import ModelCopies
from flame.models.check.derive import DerivedModel
from flame.models.check.probes import check_length
from flame.models.described import family_of
from flame.models.documents import scale_rope_by_document
from flame.models.experts import expert_layers
from flame.models.libraries import package_of, require_fla_device
from flame.models.own_forward.sizes import is_measurable
from flame.models.own_forward.whole import Padding
from flame.models.plan import ModelPlan, UnshardedModel, build_parts
from flame.models.scaling import Scaling, plan_scaling
from flame.models.weights.pretrained import PretrainedWeights, Readers, open_pretrained
from flame.models.weights.untrained import untrained_tensors
from flame.parallel.mesh import Mesh
from flame.parallel.precision import Precision
from flame.parallel.sharded import ShardedModel
from flame.tasks.text.new_tokens import FirstWeights, listed_ids, unlearnable, unlearnt_ids
from flame.tasks.text.packed import packed_forward
from flame.tasks.text.planner import Planner, attention_state

logger = logging.getLogger(__name__)

SHAPE_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "tie_word_embeddings",
)


class CausalLM(TaskModel):
    """A causal language model of transformers, of fla or of the user's own."""

    def __init__(
        self,
        model: ModelConfig,
        training: TrainingConfig,
        parallelism: ParallelismConfig,
        moe: MoeConfig | None = None,
        roles: RoleSettings | None = None,
    ) -> None:
        self._planners: dict[torch.device, Planner] = {}
        # The task's state in the checkpoint, on a resume.
        self._saved: dict[str, Any] = {}
        self._plan = ModelPlan()
        self._balancer: Balancer | None = None
        self._untrained: Readers = {}
        # With frozen embeddings, how many ids they were trained for.
        self._frozen_ids: int | None = None
        self._model = model
        self._training = training
        self._parallelism = parallelism
        self._moe = moe or MoeConfig()
        self._roles = roles or RoleSettings()
        self.tokenizer, self.config, fields = self._read_model()
        self._padding = Padding(self.tokenizer.eos_id, longest_segment(training))
        self._declared_ids = self.config.get_text_config().vocab_size
        vocabulary.fit_to_tokenizer(self.config, self.tokenizer)
        self._shape = None
        if is_described(fields):
            vocab_size = self.config.get_text_config().vocab_size
            self._shape = Shape.from_fields(fields | {"vocab_size": vocab_size})

    def _read_model(self) -> tuple[Tokenizer, PretrainedConfig, dict[str, Any]]:
        """The tokenizer, the model's config, and the fields of its language model."""
        model = self._model
        path, trusted = model.tokenizer_path or "", model.trust_remote_code
        tokenizer = load_tokenizer(path, trusted, model.special_tokens)
        fields = read_model_fields(model)
        return tokenizer, hf_config(fields, model), fields

    def build_model(self, attention: str | None = None) -> PreTrainedModel:
        """The library's own model, with no storage behind its matrices."""
        return self._build(self.config, attention)

    def _build(self, config: Any, attention: str | dict[str, str] | None) -> PreTrainedModel:
        config = copy.deepcopy(config)
        if package_of(type(config)) == "fla":
            # flame's fused loss takes the place of fla's.
            config.update({"fuse_cross_entropy": False, "fuse_linear_cross_entropy": False})
        model = build_on_meta(
            config,
            self._model.trust_remote_code,
            self._training.seed,
            attn_implementation=attention,
        )
        vocabulary.free_padding_rows(model)
        if self._training.varlen:
            scale_rope_by_document(model, longest_segment(self._training))
        return model.train()

    @cached_property
    def _meta_model(self) -> PreTrainedModel:
        return self.build_model()

    def parameter_count(self) -> int:
        if self._shape is not None:  # Without building what may be a million layers.
            return self._shape.parameters
        return sum(parameter.numel() for parameter in self._meta_model.parameters())

    @cached_property
    def _derived(self) -> DerivedModel | None:
        """Derive the model's family by running it, or return None if it has a described one.

        None for fla's models too, whose layers do not run on a CPU.
        """
        if self._shape or package_of(type(self.config)) == "fla" or self._decoder_family():
            return None
        degree = self._parallelism.tensor_parallel_degree
        return DerivedModel(self._build, self.config, self._meta_model, degree)

    def restore(self, state: dict[str, Any]) -> None:
        # A run that has no record of its balancing began when there was only one kind.
        self._saved = {"balance": "microbatch"} | state
        self._frozen_ids = state.get("frozen_ids")

    def state(self) -> dict[str, Any]:
        plan, proven = self._plan, self._plan.proof or self._saved.get("proven")
        return (
            {"proven": proven, "frozen_ids": self._frozen_ids}
            | (self._balancer.state() if self._balancer else {})
            | ({"balance": plan.moe.balance} if plan.moe else {})
            | attention_state(plan, self._training)
        )

    def plan(self, world: World, mesh: Mesh, rows: int | None) -> ModelPlan:
        world.together(lambda: self._cost)  # On every rank, as it runs the model.
        planner = world.together(lambda: self._planner(mesh.device))
        plan = planner.plan(world, mesh, rows, self._saved)
        scaling = world.together(lambda: self._scaling)
        if rows and self._roles.scaling != ScalingConfig():
            logger.info("%s", scaling.in_words(), extra=ONCE_A_RUN)
        return plan

    def build_parts(self, plan: ModelPlan, mesh: Mesh) -> UnshardedModel:
        root, self._plan = self.build_model(plan.attention_name), plan
        model = build_parts(plan, root, mesh.device)
        if plan.moe and not self._parallelism.splits_backward and (layers := expert_layers(root)):
            self._balancer = Balancer(root, layers, plan.moe, self._padding, self._saved)
        return replace(model, balancer=self._balancer)

    def packed_forward(self, world: World, mesh: Mesh, model: ShardedModel) -> PackedForward | None:
        return packed_forward(self._planner(mesh.device), self._plan, model, world, mesh)

    def reference(self) -> UnshardedModel:
        device = self._any_planner().copies.device
        return build_parts(self._reference_plan(), self.build_model(), device)

    def _reference_plan(self) -> ModelPlan:
        return self._any_planner().reference_plan()

    def _any_planner(self) -> Planner:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return self._planner(next(iter(self._planners), default))

    def _planner(self, device: torch.device) -> Planner:
        if device not in self._planners:
            model, training, derived = self._meta_model, self._training, self._derived
            if self._shape is None:
                check_length(model, training.seq_len, self._model.trust_remote_code)
            require_fla_device(model.config, device)
            family = derived.family if derived else None
            dtype = Precision.of(training, device).compute
            self._planners[device] = Planner(
                meta_model=model,
                copies=ModelCopies(self._build, self.config, family, device, dtype),
                family=self._decoder_family(),
                derived=derived,
                stock_shape=self._shape if package_of(type(model)) == "transformers" else None,
                attention=self._model.attention,
                training=training,
                parallelism=self._parallelism,
                moe=self._moe,
                padding=self._padding,
            )
        return self._planners[device]

    def _decoder_family(self) -> Family | None:
        return family_of(self._meta_model)

    @cached_property
    def _scaling(self) -> Scaling:
        return plan_scaling(self._meta_model, self._roles, lambda: self._any_planner().copies)

    def initial_weights(
        self, wanted: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if self._model.pretrained is None:
            seed = self._training.seed
            yield from self._scaling.initial_weights(self._meta_model, wanted, seed, device)
            return
        source = self._model.pretrained
        stored = self._open_pretrained(source)
        self._untrained = untrained_tensors(
            self._model, self.config, self._meta_model, stored.unused
        )
        yield from vocabulary.fitted_weights(self._meta_model, stored, wanted, source)

    def _open_pretrained(self, source: str) -> PretrainedWeights:
        return open_pretrained(source, self._meta_model, self._model.trust_remote_code)

    def untrained(self) -> Readers:
        # The readers of a pickled model keep all of it mapped.
        readers, self._untrained = self._untrained, {}
        return readers

    def require_learnable(self, root: Any, start: Start | None) -> None:
        if root.get_input_embeddings().weight.requires_grad:
            self._frozen_ids = None
        elif start.state is None if start else self._model.pretrained:
            weights = FirstWeights(self._model, start, self._meta_model, self._declared_ids)
            tokenizer = load_tokenizer(
                self._model.tokenizer_path or "", self._model.trust_remote_code
            )
            if new := weights.new_ids(tokenizer):
                cure = "Train them first, without LoRA and with the language model unfrozen"
                raise unlearnable("The tokenizer", tokenizer, new, cure)
            self._frozen_ids = weights.rows

    def rows_to_train(self, start: Start | None, data: RecordData | None) -> set[int]:
        """The ids whose rows have to train under LoRA. `data` is sampled, if it is given."""
        ids = listed_ids(self._model, self.tokenizer)
        if not (start or self._model.pretrained):
            return ids
        weights = FirstWeights(self._model, start, self._meta_model, self._declared_ids)
        if data is not None:
            ids |= {*weights.new_ids(self.tokenizer), *unlearnt_ids(weights, data)}
        return ids and ids | set(range(weights.rows, self.tokenizer.vocab_size))

    @property
    def learnable_ids(self) -> Callable[[], int | None] | None:
        """Return a function that gives how many ids frozen embeddings have been trained for.

        Returns None if the tokenizer has no more ids than the model's config, as no limit is needed
        then. The function itself gives None where no limit applies.
        """
        has_new_ids = self.tokenizer.vocab_size > self._declared_ids
        return (lambda: self._frozen_ids) if has_new_ids else None

    def parameter_roles(self) -> ParameterRoles:
        model = self._meta_model
        growable = vocabulary.vocabulary_tensors(model)
        return ParameterRoles(hidden_matrices(model), growable, scales=self._scaling.scales)

    def shape(self) -> dict[str, Any]:
        text = copy.copy(self.config.get_text_config())
        # Otherwise a size that some layers override, as Gemma 4's do head_dim, cannot be read.
        text.allow_global_per_layer_attribute_access = True
        added = {SPECIAL_TOKENS: list(self.tokenizer.added)} if self.tokenizer.added else {}
        return {field: getattr(text, field, None) for field in SHAPE_FIELDS} | added

    def model_fields(self) -> dict[str, Any]:
        return json.loads(self.config.to_json_string(use_diff=False))

    def host_inputs(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        is_stock_family = (
            self._shape is not None and package_of(type(self.config)) == "transformers"
        )
        may_be_flash = self._model.attention == "flash" or torch.cuda.is_available()
        if (is_stock_family and not may_be_flash) or "position_ids" not in arrays:
            return {}
        return {"document_starts": arrays["position_ids"] == 0}

    @cached_property
    def _cost(self) -> Shape | LinearCost | None:
        if derived := self._derived:
            return derived.shape if is_measurable(self._meta_model, derived.family) else None
        if package_of(type(self.config)) != "fla" or self.config.model_type not in FLA_FAMILIES:
            return self._shape
        linears = (part for part in self._meta_model.modules() if isinstance(part, torch.nn.Linear))
        matrices = sum(linear.weight.numel() for linear in linears)
        return LinearCost(matrices, self.config.hidden_size, self.config.attn)

    def matrix_parameters(self) -> int | None:
        return self._cost.matrix_parameters if self._cost else None

    def flops(self, arrays: dict[str, np.ndarray]) -> float | None:
        if self._cost is None:
            return None
        rows, length = arrays["input_ids"].shape
        lengths, counts = [length], [rows]
        if "position_ids" in arrays:
            starts = np.flatnonzero(arrays["position_ids"] == 0)
            found = np.unique(np.diff(starts, append=rows * length), return_counts=True)
            lengths, counts = (values.tolist() for values in found)
        per_token = map(self._cost.flops_per_token, lengths)
        return sum(f * n * count for f, n, count in zip(per_token, lengths, counts, strict=True))

    def store_assets(self, folder: Path) -> None:
        model, tokenizer = self._model, self.tokenizer
        if model.special_tokens:  # An export adds those of its own step.
            tokenizer = load_tokenizer(model.tokenizer_path or "", model.trust_remote_code)
        write_assets(folder, self.config, tokenizer)
        digests = json.dumps(tokenizer.describe(), indent=1)
        (folder / TOKENIZER_DIGESTS).write_text(digests + "\n")

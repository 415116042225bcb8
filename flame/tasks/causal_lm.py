"""Next-token prediction on text."""

import copy
import json
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig, PreTrainedModel

from flame.config.schema import ModelConfig, ParallelismConfig, TrainingConfig
from flame.data.stream import Stream, open_stream
from flame.data.tokenizer import Tokenizer, load_tokenizer
from flame.errors import UserError
from flame.families.checks import context_method
from flame.families.family import FAMILIES
from flame.families.model_config import read_model_fields
from flame.families.shape import Shape
from flame.families.stages import split_stages
from flame.kernels.attention import choose_kernels
from flame.kernels.loss import IGNORED_LABEL, FusedLoss
from flame.models import vocabulary
from flame.models.assembly import Assembly, Stage
from flame.models.build import block_names, build_on_meta, hf_config
from flame.models.general import WholeModel, check_length
from flame.models.init import initial_weights
from flame.models.pretrained import open_pretrained
from flame.models.staged import ATTENTION_NAME, DecoderStage
from flame.parallel.compile import make_compiler
from flame.parallel.mesh import Mesh

SHAPE_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)


class CausalLM:
    def __init__(
        self, model: ModelConfig, training: TrainingConfig, parallelism: ParallelismConfig
    ) -> None:
        self._model = model
        self._training = training
        self._parallelism = parallelism
        self.tokenizer = load_tokenizer(model.tokenizer_path or "", model.trust_remote_code)
        fields = read_model_fields(model)
        self.config = hf_config(fields, model)
        self._boundary_ids = vocabulary.fit_to_tokenizer(self.config, self.tokenizer)
        self._family = FAMILIES.get(self.config.model_type)
        self._shape = None
        if self._family:
            self._shape = Shape.from_fields(fields | {"vocab_size": self.config.vocab_size})

    def build_model(self, attention: str | None = None) -> PreTrainedModel:
        """The library's own model, with no storage behind its matrices."""
        model = build_on_meta(
            copy.deepcopy(self.config),
            self._model.trust_remote_code,
            self._training.seed,
            attn_implementation=attention,
        )
        vocabulary.free_padding_row(model, self._boundary_ids)
        return model.train()

    @cached_property
    def _blueprint(self) -> PreTrainedModel:
        return self.build_model()

    def assemble(self, mesh: Mesh) -> Assembly:
        if self._model.attention == "flex" and mesh.device.type == "cpu":
            raise UserError("model.attention flex has no backward pass on a CPU. Use auto.")
        if self._family is None or self._shape is None:
            names = {"auto": None, "flex": "flex_attention"}
            return self._assemble_whole(names.get(self._model.attention, self._model.attention))
        root = self.build_model(ATTENTION_NAME)
        kernels = choose_kernels(
            self._model.attention,
            set(self._shape.windows),
            self._training.seq_len,
            is_masked=self._training.varlen or self._splits_queries(mesh),
            has_dropout=self.config.attention_dropout > 0,
            device_type=mesh.device.type,
        )
        loss = FusedLoss(make_compiler(self._training) if mesh.device.type != "cpu" else None)
        stages = {}
        for index, blocks in enumerate(split_stages(self._shape, self._parallelism)):
            if index % mesh.layout.pipeline == mesh.pipeline.get_local_rank():
                decoder = DecoderStage(root, self._family, blocks, kernels, loss)
                # A tied embedding has to be gathered with the head.
                is_alone = not (self._shape.tied and decoder.head is not None)
                stages[index] = Stage(
                    module=decoder,
                    blocks=dict(zip(blocks, decoder.blocks, strict=True)),
                    units=[decoder.embedding] if decoder.embedding and is_alone else [],
                )
        return Assembly(
            root=root,
            stages=stages,
            family=self._family,
            context_method=context_method(self._shape, self._parallelism),
            carried_shape=(self._training.seq_len, self._shape.hidden),
        )

    def _splits_queries(self, mesh: Mesh) -> bool:
        assert self._shape is not None
        method = context_method(self._shape, self._parallelism)
        return mesh.layout.context > 1 and method == "allgather"

    def reference(self) -> Assembly:
        return self._assemble_whole(attention=None)

    def _assemble_whole(self, attention: str | None) -> Assembly:
        root = self.build_model(attention)
        check_length(root, self._training.seq_len)
        blocks = dict(enumerate(root.get_submodule(name) for name in block_names(root)))
        return Assembly(root=root, stages={0: Stage(module=WholeModel(root), blocks=blocks)})

    def initial_weights(
        self, wanted: Collection[str], device: torch.device
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if self._model.pretrained is None:
            yield from initial_weights(self._blueprint, wanted, self._training.seed, device)
            return
        source = self._model.pretrained
        stored = open_pretrained(source, self._blueprint, self._model.trust_remote_code)
        shapes = {name: tensor.shape for name, tensor in self._blueprint.state_dict().items()}
        growable = self.growable()
        for name in wanted:
            tensor, shape = stored[name], shapes[name]
            if name in growable and len(tensor) < shape[0]:
                tensor = vocabulary.with_rows(tensor, shape[0])
            if tensor.shape != shape:
                raise UserError(
                    f"{name} is {list(tensor.shape)} in model.pretrained ({source}), but "
                    f"{list(shape)} by model.config and model.overrides. Make them agree."
                )
            yield name, tensor

    def growable(self) -> set[str]:
        return vocabulary.vocabulary_tensors(self._blueprint)

    def shape(self) -> dict[str, Any]:
        text = self.config.get_text_config()
        return {field: getattr(text, field, None) for field in SHAPE_FIELDS}

    def model_fields(self) -> dict[str, Any]:
        return json.loads(self.config.to_json_string(use_diff=False))

    def open_stream(
        self, global_rows: int, replica: int, replicas: int, state: dict[str, Any] | None
    ) -> Stream:
        return open_stream(
            self._training,
            self.tokenizer,
            global_rows=global_rows,
            replica=replica,
            replicas=replicas,
            state=state,
        )

    def weightless_rows(self, count: int) -> dict[str, np.ndarray]:
        positions = np.tile(np.arange(self._training.seq_len), (count, 1))
        return {
            "input_ids": np.full_like(positions, self.tokenizer.eos_id),
            "labels": np.full_like(positions, IGNORED_LABEL),
            "position_ids": positions,
        }

    def flops(self, arrays: dict[str, np.ndarray]) -> float | None:
        if self._shape is None:
            return None
        rows, length = arrays["input_ids"].shape
        lengths, counts = [length], [rows]
        if "position_ids" in arrays:
            starts = np.flatnonzero(arrays["position_ids"] == 0)
            pieces = np.unique(np.diff(starts, append=rows * length), return_counts=True)
            lengths, counts = (values.tolist() for values in pieces)
        per_token = map(self._shape.flops_per_token, lengths)
        return sum(f * n * count for f, n, count in zip(per_token, lengths, counts, strict=True))

    def assets(self) -> tuple[PretrainedConfig, Tokenizer]:
        return self.config, self.tokenizer

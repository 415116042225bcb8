"""A job on one parallel layout, with the sizes that the estimates of memory and speed share."""

from dataclasses import dataclass, replace
from functools import cached_property

from flame.config.layout import (
    BatchPlan,
    Layout,
    casts_directly,
    plan_batch,
    reshards,
    resolve_layout,
)
from flame.config.schema import JobConfig, RecomputeConfig
from flame.families.shape import Shape
from flame.families.splitting import context_method, pipeline_blocks

FLOAT32 = 4
GIB = 2**30


@dataclass(frozen=True)
class PlacedJob:
    """A job's config with its model's sizes, one layout, and the batch split over that layout."""

    config: JobConfig
    shape: Shape
    layout: Layout
    batch: BatchPlan
    teacher_shape: Shape | None = None

    @classmethod
    def of(
        cls, config: JobConfig, shape: Shape, gpus: int, teacher: Shape | None = None
    ) -> "PlacedJob":
        layout = resolve_layout(config.parallelism, gpus)
        batch = plan_batch(config.training, config.parallelism, layout)
        return cls(config, shape, layout, batch, teacher)

    @cached_property
    def teacher(self) -> "PipelineRank | None":
        """The teacher's blocks on a rank, if the job has a teacher. It then has no pipeline."""
        if self.teacher_shape is None:
            return None
        config = replace(self.config, activation_checkpoint=RecomputeConfig())
        layout = self.layout if self.teacher_shape.experts else replace(self.layout, expert=1)
        return PlacedJob(config, self.teacher_shape, layout, self.batch).ranks[0]

    @property
    def never_reshards(self) -> bool:
        return self.config.parallelism.fsdp_reshard_after_forward == "never"

    @property
    def compute_bytes(self) -> int:
        return FLOAT32 if self.config.training.mixed_precision_param == "float32" else 2

    @property
    def reduce_bytes(self) -> int:
        return FLOAT32 if self.config.training.mixed_precision_reduce == "float32" else 2

    @property
    def gathered_block_bytes(self) -> int:
        """The bytes of one parameter of a block, as FSDP gathers it."""
        gathers_float8 = (
            self.config.uses_float8 and self.config.float8.enable_fsdp_float8_all_gather
        )
        return 1 if gathers_float8 and self.weight_ranks > 1 else self.compute_bytes

    @property
    def weight_ranks(self) -> int:
        """The number of ranks that FSDP shards the weights over."""
        return self.layout.shard * self.layout.context

    @property
    def shard_bytes(self) -> float:
        """The GPU bytes that a rank's shard takes per parameter, as weight or as gradient."""
        return 0 if self.config.training.enable_cpu_offload else FLOAT32 / self.weight_ranks

    @property
    def casts_directly(self) -> bool:
        return casts_directly(
            self.shape.parameters,
            self.layout,
            self.config.training,
            self.config.activation_offload,
            is_mixed_precision=self.compute_bytes < FLOAT32,
            is_described=self.shape.is_described,
        )

    @property
    def uses_fsdp(self) -> bool:
        is_plain = self.compute_bytes == FLOAT32 and not self.config.training.enable_cpu_offload
        return self.layout.world_size > 1 or not (is_plain or self.casts_directly)

    @property
    def reshards(self) -> bool:
        config = self.config
        return reshards(self.shape.parameters, self.layout, config.training, config.parallelism)

    @property
    def block_parameters(self) -> float:
        """The number of a block's parameters on one tensor-parallel rank, before FSDP."""
        return self.shape.block_parameters / self.layout.tensor

    @property
    def expert_parameters(self) -> float:
        """The number of parameters in the experts of a block that one rank computes with."""
        return self.shape.expert_parameters / self.layout.expert

    @property
    def dense_parameters(self) -> float:
        return self.block_parameters - self.shape.expert_parameters / self.layout.tensor

    @property
    def gathered_parameters(self) -> float:
        """The number of parameters that FSDP gathers for one block."""
        return self.dense_parameters + self.expert_parameters

    @property
    def expert_shards(self) -> int:
        """The number of ranks that FSDP shards an expert over."""
        return self.layout.expert_ranks // self.layout.expert

    @property
    def routed_bytes(self) -> float:
        """The bytes of the copies of a microbatch's hidden states that go to experts."""
        return self.shape.experts_per_token * self.hidden_bytes / self.layout.tensor

    @property
    def head_parameters(self) -> float:
        return self.shape.head_parameters / self.layout.tensor

    @property
    def tokens(self) -> int:
        """The number of tokens in one microbatch, on one context-parallel rank."""
        rows = self.batch.microstep_rows // self.batch.pipeline_microbatches
        return rows * self.config.training.seq_len // self.layout.context

    @property
    def microbatches(self) -> int:
        """The number of microbatches in one optimizer step."""
        return self.batch.accumulation * self.batch.pipeline_microbatches

    @property
    def hidden_bytes(self) -> int:
        """The bytes of a microbatch's hidden states, before sequence parallelism splits them."""
        return self.tokens * self.shape.hidden * self.compute_bytes

    @property
    def gathers_keys(self) -> bool:
        """Whether context parallelism all-gathers the keys and values."""
        method = context_method(self.shape.kv_heads, self.config.parallelism)
        return self.layout.context > 1 and method == "allgather"

    @property
    def trades_heads(self) -> bool:
        """Whether context parallelism trades tokens for heads, as Ulysses does."""
        return self.layout.context > 1 and not self.gathers_keys

    @property
    def recomputes_per_op(self) -> bool:
        recompute = self.config.activation_checkpoint
        return recompute.mode == "selective" and recompute.selective_ac_option == "op"

    def recomputed(self, blocks: range) -> int:
        """How many of these blocks run their forward pass again, wholly or in part."""
        recompute = self.config.activation_checkpoint
        if recompute.mode == "none":
            return 0
        if recompute.mode == "full" or self.recomputes_per_op:
            return len(blocks)
        return sum(index % int(recompute.selective_ac_option) == 0 for index in blocks)

    @cached_property
    def ranks(self) -> list["PipelineRank"]:
        stages = pipeline_blocks(self.shape, self.config.parallelism)
        stages[-1] = range(stages[-1].start, stages[-1].stop + self.shape.mtp_layers)
        count = self.layout.pipeline
        return [PipelineRank(self, index, stages[index::count]) for index in range(count)]


@dataclass(frozen=True)
class PipelineRank:
    """The blocks and weights that one pipeline rank holds: without a pipeline, all of them."""

    job: PlacedJob
    index: int
    stages: list[range]

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_last(self) -> bool:
        return self.index == self.job.layout.pipeline - 1

    @property
    def blocks(self) -> int:
        return sum(map(len, self.stages))

    @property
    def recomputed_blocks(self) -> int:
        return sum(map(self.job.recomputed, self.stages))

    @property
    def has_own_embedding(self) -> bool:
        """Whether it holds an embedding that is not also its head."""
        shape = self.job.shape
        embeds = self.is_first or (self.is_last and shape.mtp_layers > 0)
        return embeds and not (self.is_last and shape.tied)

    @property
    def end_parameters(self) -> float:
        """The number of parameters outside of blocks: in the embedding, the head and [mtp]."""
        joins = self.is_last * self.job.shape.mtp_layers * 2 * self.job.shape.hidden**2
        return (self.has_own_embedding + self.is_last) * self.job.head_parameters + joins

    @property
    def parameters(self) -> float:
        return self.blocks * self.job.block_parameters + self.end_parameters

    @property
    def gathered_parameters(self) -> float:
        return self.blocks * self.job.gathered_parameters + self.end_parameters

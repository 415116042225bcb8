"""Writing a dense model as a mixture of experts, in a folder that transformers loads."""

import logging
import math
import shutil
from pathlib import Path

import torch
from transformers import PreTrainedModel

from flame.checkpoint.matching import some
from flame.checkpoint.ranks import explain
from flame.checkpoint.reading import StoredTensors
from flame.config.model import ModelConfig
from flame.data.tokenizers.saving import make_tokenizer_portable
from flame.engine.disk import free_bytes, in_units
from flame.errors import UserError
from flame.export.config_files import save_portable_config
from flame.export.from_hf import tokenizer_of
from flame.export.publish import publishing
from flame.export.weight_files import write_shards
from flame.families.model_config import read_model_fields
from flame.models.assets import GENERATION_CONFIG
from flame.models.build import build_on_meta, hf_config, stored_tensors
from flame.models.experts import has_experts
from flame.models.weights.pretrained import (
    Readers,
    declared_dtype,
    find_file,
    open_pretrained,
    vocabulary_names,
)
from flame.tools.upcycle.matching import matching_mixture, mixture_weights

logger = logging.getLogger(__name__)

# A file is made in memory. It has at least one block, so a large model's are larger.
_SHARD_BYTES = 2**28


class _Upcycled(StoredTensors):
    """A mixture's weights, read as a checkpoint. Matrices have `dtype`, and vectors their own."""

    def __init__(self, mixture: PreTrainedModel, readers: Readers, dtype: torch.dtype) -> None:
        self.shapes = {name: tuple(t.shape) for name, t in stored_tensors(mixture).items()}
        self._readers, self._dtype = readers, dtype

    def dtype(self, key: str) -> torch.dtype:
        return self._dtype if len(self.shapes[key]) > 1 else self._readers[key]().dtype

    def read(self, key: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self._readers[key]().to(dtype or self.dtype(key))


def upcycle(
    source: str, experts: int, active: int, output: Path, seed: int, trusted: bool, drops: bool
) -> None:
    """Write the model in a folder or on the hub to `output`, with `experts` copies of each MLP.

    `drops` says whether tensors outside its language model may be left out.
    """
    section = ModelConfig(config=source, pretrained=source, trust_remote_code=trusted)
    fields = read_model_fields(section)
    dense = build_on_meta(hf_config(fields, section), trusted)
    if has_experts(dense):
        raise UserError(f"{source} is a mixture of experts already. Give a dense model.")
    mixture = matching_mixture(source, dense, experts, active, trusted)
    config, tokenizer = mixture.config, tokenizer_of(source, dense.config, trusted)
    weights = open_pretrained(source, dense, trusted)
    if weights.unused and not drops:
        raise UserError(
            f"{source} has {len(weights.unused)} tensors outside its language model, which the "
            f"mixture would lack: {some([*weights.unused])}. To do without them, add "
            "--language_model_only."
        )
    dtype = weights[vocabulary_names(dense)[0]].dtype
    stored = _Upcycled(mixture, mixture_weights(mixture, dense, weights, seed), dtype)
    parameters = sum(map(math.prod, stored.shapes.values()))
    if (size := parameters * dtype.itemsize) > (free := free_bytes(output)):
        raise UserError(
            f"The mixture takes {in_units(size)}, and {in_units(free)} is free at {output}. "
            "Make room, choose another --output, or lower --experts."
        )
    if tokenizer is None:
        logger.warning("%s has no tokenizer. To train, give model.tokenizer_path.", source)
    config.architectures, config.dtype = [type(mixture).__name__], declared_dtype(fields) or dtype
    # With no checkpoint behind it, a later export to this folder will move it aside.
    origin = dict.fromkeys(("run", "step", "checkpoint_checksum")) | {"upcycled_with_seed": seed}
    try:
        with publishing(output, origin, lambda _: False) as folder:
            save_portable_config(folder, config)
            if settings := find_file(source, GENERATION_CONFIG):
                shutil.copyfile(settings, folder / GENERATION_CONFIG)
            if tokenizer:
                tokenizer.save(folder)
                make_tokenizer_portable(folder)
            write_shards(folder, mixture, stored, {n: n for n in stored.shapes}, None, _SHARD_BYTES)
    except Exception as error:  # safetensors and tokenizers have their own for a full disk.
        raise explain(error, f"write {output}") from error
    logger.info("Wrote a %s model with %s parameters.", config.model_type, f"{parameters:,}")

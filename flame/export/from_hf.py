"""A Hugging Face model as a step-0 checkpoint, which a run then starts from."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from flame.checkpoint.folder import complete_steps, step_of
from flame.checkpoint.frozen import UNTRAINED
from flame.checkpoint.manifest import MODEL, FileRecord
from flame.checkpoint.ranks import Ranks, explain
from flame.checkpoint.store import Disk
from flame.checkpoint.writing import Draft, plan_writes, write_step
from flame.config.model import ModelConfig
from flame.config.task_schema import owner_of
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.errors import UserError
from flame.export.assets import record_base, store_assets
from flame.export.task_hooks import hooks_of
from flame.families.model_config import read_model_fields
from flame.models.assets import Saveable, write_assets
from flame.models.build import build_on_meta, hf_config, stored_tensors
from flame.models.weights.pretrained import PretrainedWeights, Readers, find_file, open_pretrained
from flame.models.weights.untrained import untrained_tensors

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")


def import_model(source: str, checkpoint: Path, trust_remote_code: bool = False) -> Path:
    """Write the weights of a folder or hub model, as stored, with its config and tokenizer."""
    if step_of(checkpoint):
        raise UserError(
            f"A run starts from imported weights at step 0. Use --checkpoint "
            f"{checkpoint.with_name('step-0')}."
        )
    if checkpoint.exists() and (checkpoint.is_file() or any(checkpoint.iterdir())):
        raise UserError(
            f"{checkpoint} already exists. Name a new folder, such as RUN/checkpoint/step-0."
        )
    if step_of(checkpoint) == 0 and (trained := complete_steps(checkpoint.parent)):
        raise UserError(
            f"{checkpoint.parent} already has step {trained[-1]}, which a run there would resume "
            "from. Import into a new run folder."
        )
    section = ModelConfig(config=source, pretrained=source, trust_remote_code=trust_remote_code)
    config = hf_config(read_model_fields(section), section)
    model = build_on_meta(config, trust_remote_code)
    weights = open_pretrained(source, model, trust_remote_code)
    try:
        tokenizer = tokenizer_of(source, config, trust_remote_code)
        readers: dict[str, Readers] = {
            MODEL: {name: partial(weights.__getitem__, name) for name in stored_tensors(model)},
            UNTRAINED: untrained_tensors(section, config, model, weights.unused),
        }
        # Each is read again for its file, as fused or dequantized ones may not all fit in memory.
        blanks = {
            part: {name: read().to("meta") for name, read in named.items()}
            for part, named in readers.items()
        }
    except OSError as error:
        raise explain(error, f"read {source}") from error

    def write(assets: Path) -> None:
        write_assets(assets, config, tokenizer)
        record_base(assets, [source])

    def finish(records: list[FileRecord]) -> None:
        draft.seal(records)
        store_assets(path, write)
        Disk().commit(path)

    ranks = Ranks(None)
    plan = plan_writes(blanks, ranks)
    path = ranks.on_first(f"write {checkpoint}", lambda: Disk().begin(checkpoint.resolve()))
    draft = Draft(0, path, path)
    by_key = {f"{part}.{n}": read for part, named in readers.items() for n, read in named.items()}
    write_step(draft, plan, PretrainedWeights(by_key), ranks, finish)
    logger.info("Imported %s to %s.", source, checkpoint)
    return checkpoint


def tokenizer_of(source: str, config: Any, trusted: bool) -> Saveable | None:
    """The tokenizer or the processor of a folder or hub model, if it has one."""
    if not any(find_file(source, name) for name in _TOKENIZER_FILES):
        return None
    if task := owner_of(config.model_type):
        return hooks_of(task).load_processor(source, config, trusted)
    return load_tokenizer(source, trusted)

"""Writing sources as pre-tokenised shards."""

import json
import logging
import re
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from flame.config.data import DataConfig
from flame.config.schema import ModelConfig
from flame.data.formats.records import Document
from flame.data.formats.shard_files import write_shards
from flame.data.sources.checks import check_data
from flame.data.sources.spec import SHARDS_MANIFEST, SourceSpec, source_specs
from flame.data.stream.opening import SourceOpener, naming_source
from flame.data.stream.packing import tokenise
from flame.data.stream.source import Source
from flame.data.threads import in_background
from flame.data.tokenizers.tokenizer import Tokenizer, load_tokenizer
from flame.errors import FlameError, UserError
from flame.files import sync_path, write_text_atomically

logger = logging.getLogger(__name__)

_BATCH_CHARACTERS = 2 << 20

# Is told a source's name, the share of it that is done, and its tokens so far.
Report = Callable[[str, float, int], None]


def checked_tokenizer(config: DataConfig, model: ModelConfig) -> Tokenizer:
    """For the commands that read a job's data, and need no model."""
    if not model.tokenizer_path:
        raise UserError("Set model.tokenizer_path: a hub id, a folder, bytes or tiktoken:NAME.")
    check_data(config, model.tokenizer_path)
    return load_tokenizer(model.tokenizer_path, model.trust_remote_code)


def tokenize_sources(
    config: DataConfig, tokenizer: Tokenizer, output: Path, report: Report
) -> list[Path]:
    """A folder of shards for each source. The output appears only when all are written."""
    specs = source_specs(config)
    output = output.resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"{output} already holds files. Remove it, or choose another --output.")
    parts = [""] if len(specs) == 1 else [_part_name(n, spec) for n, spec in enumerate(specs, 1)]
    draft = output.with_name(f".{output.name}.partial")
    opener = SourceOpener(config, tokenizer, lanes=1)
    try:
        draft.mkdir(parents=True, exist_ok=True)
        with FileLock(draft / ".lock", timeout=0):
            try:
                _remove_all_but_lock(draft)
                sources = [opener.open(spec) for spec in specs]
                for spec, source, part in zip(specs, sources, parts, strict=True):
                    (draft / part).mkdir(exist_ok=True)
                    _write(draft / part, spec.name, source, tokenizer, config.num_workers, report)
                if len(parts) > 1:
                    index = {"version": 1, "parts": parts}
                    write_text_atomically(
                        draft / SHARDS_MANIFEST, json.dumps(index, indent=1) + "\n"
                    )
                draft.replace(output)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        (output / ".lock").unlink(missing_ok=True)
        sync_path(output.parent)
    except Timeout:
        raise UserError(f"Another flame data tokenize is writing {output}.") from None
    except OSError as error:
        raise FlameError(f"Cannot write {output}: {error.strerror or error}.") from error
    finally:
        opener.close()
    return [output / part for part in parts]


def _write(
    folder: Path, name: str, source: Source, tokenizer: Tokenizer, workers: int, report: Report
) -> None:
    def documents() -> Iterator[np.ndarray]:
        pending: deque[Future[list[np.ndarray]]] = deque()
        tokens, batches = 0, _batches(source.read_all())
        while True:
            while len(pending) < max(workers, 1) and (batch := next(batches, None)):
                pending.append(in_background(partial(tokenise, tokenizer, batch)))
            if not pending:
                return report(name, 1, tokens)
            done = pending.popleft().result()
            yield from done
            tokens += sum(map(len, done))
            report(name, source.share_read(), tokens)

    with naming_source(name):
        shards = write_shards(folder, documents(), tokenizer)["shards"]
    counts = (f"{sum(shard[key] for shard in shards):,}" for key in ("documents", "tokens"))
    logger.info(
        "%s: %s documents, %s tokens; skipped %d empty and %d malformed records.",
        *(name, *counts, source.identity.empty, source.identity.bad),
    )


def _batches(documents: Iterator[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document) + 64
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _part_name(number: int, spec: SourceSpec) -> str:
    stem = re.sub(r"\W+", "-", Path(spec.name).name).strip("-")
    return f"{number}-{stem[:60]}"


def _remove_all_but_lock(draft: Path) -> None:
    """What a killed run of this command left."""
    for path in draft.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != ".lock":
            path.unlink()

"""The text of a job's sources, mixed as the run will mix it over all its stages.

There is no tokenizer yet, so a share of tokens is taken as that share of UTF-8 bytes.
"""

import heapq
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from flame.config.data import DataConfig
from flame.config.schema import JobConfig
from flame.data.formats.conversations import ChatDecoder, Conversation
from flame.data.formats.records import Document
from flame.data.loss_mask import plain_ids
from flame.data.sources.checks import check_source, holds_only_ids
from flame.data.sources.held_out import check_held_out
from flame.data.sources.spec import SourceSpec, source_specs
from flame.data.stream.opening import SourceOpener
from flame.data.stream.sample import Sample
from flame.data.stream.sizes import Size, token_shares
from flame.data.stream.source import naming_source
from flame.data.tokenizers import chatml
from flame.data.tokenizers.chat import ChatTemplate, Message
from flame.data.tokenizers.saving import END_OF_TEXT
from flame.data.tokenizers.tokenizer import ByteTokenizer
from flame.engine.flops import token_flops
from flame.engine.held_out import check_no_overlap
from flame.engine.plan import from_scratch, plan_run
from flame.errors import UserError

# The characters of a source that its size is told from.
PROBE_CHARACTERS = 4 << 20
# The library needs over 100 bytes of memory for each byte of a text, so documents are cut.
_PIECE_CHARACTERS = 8 << 10
# Only to weigh a stage in epochs against one in steps.
_BYTES_PER_TOKEN = 4
# Small sources are repeated to reach their shares, up to this multiple of all the text there is.
_MOST_GROWTH = 4
_RESERVED = re.compile("|".join(map(re.escape, [END_OF_TEXT, *chatml.TOKENS])))


class _PlainChat(ChatTemplate):
    """Stands in for a chat template: a conversation's ids are the bytes of what its parts say."""

    def __init__(self) -> None:
        pass

    def encode(
        self, messages: list[Message], tools: Any, trained: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        parts = filter(None, [tools, *(part for each in messages for part in each.values())])
        spelt = partial(json.dumps, ensure_ascii=False, default=str)
        text = "\n".join(part if isinstance(part, str) else spelt(part) for part in parts)
        ids = np.frombuffer(text.encode(errors="replace"), np.uint8)
        return ids, np.ones(len(ids), dtype=bool)


class _TextDecoder(ChatDecoder):
    """Reads text and conversations, and refuses records of token ids."""

    def text_or_ids(self, fields: Any, field: str) -> Document | None:
        if isinstance(value := fields[field], list | np.ndarray) and len(value):
            raise _no_text(f"The field {field}")
        return super().text_or_ids(fields, field)


def _no_text(what: str) -> UserError:
    return UserError(
        f"{what} holds no text, and a tokenizer cannot be learnt from token ids. Give the text "
        "that they were made from as training.dataset, or name it in training.text_field."
    )


class TextSource:
    """A source that is read as pieces of UTF-8 text. Its `size` counts bytes as tokens."""

    def __init__(self, opener: SourceOpener, spec: SourceSpec, assumed_bytes: int) -> None:
        """Open and measure a source. One of unknown size is taken to have `assumed_bytes`."""
        check_source(spec)
        if holds_only_ids(spec):
            raise _no_text(spec.name)
        self.name, self._source = spec.name, opener.open_alone(spec)
        # The bytes that `pieces` has given.
        self.taken = 0
        sample = Sample(self._source, PROBE_CHARACTERS)
        with naming_source(self.name):
            lengths = [sum(map(len, _pieces_of(document))) for document in sample]
        mean = max(sum(lengths), 1) / max(len(lengths), 1)
        documents = max(len(lengths), 1) / sample.share if sample.share else assumed_bytes / mean
        self.size = Size(documents, mean)

    def one_pass(self) -> Iterator[bytes]:
        """All of the source in pieces, of which any first part is a fair sample."""
        with naming_source(self.name):
            for document in Sample(self._source, math.inf):
                yield from _pieces_of(document)

    def pieces(self, wanted: float) -> Iterator[tuple[float, bytes]]:
        """About `wanted` bytes, each piece with the share of them that has come before it."""
        passes = round(wanted / self.size.tokens, 6)
        for number in range(math.ceil(passes)):
            # A whole pass is read to its end, since the size may be an estimate.
            end = math.inf if number + 1 <= passes else self.taken + passes % 1 * self.size.tokens
            for piece in self.one_pass():
                yield self.taken / wanted, piece
                self.taken += len(piece)
                if self.taken >= end:
                    return


def _pieces_of(document: Any) -> Iterator[bytes]:
    if isinstance(document, Conversation):
        document = plain_ids(document.ids).astype(np.uint8).tobytes().decode()
    for text in _RESERVED.split(document):
        for start in range(0, len(text), _PIECE_CHARACTERS):
            yield text[start : start + _PIECE_CHARACTERS].encode(errors="replace")


class Mix(ExitStack):
    """The open training sources of all a job's stages. Held-out sources are never read."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes
        self.sources: dict[str, TextSource] = {}
        # Of the whole run's text, by the source's name.
        self.shares: dict[str, float] = {}

    def open(self, config: JobConfig, world_size: int) -> None:
        """Open the job's sources, and find their shares."""

        def epoch_tokens(job: JobConfig) -> int:
            total = sum(size.tokens for size in self._sizes(job.training).values())
            return math.ceil(total / _BYTES_PER_TOKEN)

        def cost(job: JobConfig) -> float:
            """The job's own tokenizer does not exist yet."""
            return token_flops(job.with_section(replace(job.model, tokenizer_path="bytes")))

        plan = plan_run(config, world_size, from_scratch, epoch_tokens, cost=cost)
        tokens = Counter[str]()
        for job in plan.jobs:
            check_held_out(job.training, job.validation)
        check_no_overlap(plan)
        for job in plan.jobs:
            length = (job.stage.end - job.stage.start) * job.stage.step_tokens
            shares = token_shares(job.training, self._sizes(job.training))
            tokens.update({name: share * length for name, share in shares.items()})
        self.shares = {name: count / tokens.total() for name, count in tokens.items()}

    def pieces(self) -> Iterator[bytes]:
        """The text to learn from. The sources keep to their shares wherever the reading stops."""
        sizes = {name: self.sources[name].size.tokens for name in self.shares}
        all_of_each = max(sizes[name] / share for name, share in self.shares.items())
        total = min(self._most_bytes, all_of_each, _MOST_GROWTH * sum(sizes.values()))
        each = (self.sources[name].pieces(total * share) for name, share in self.shares.items())
        left = self._most_bytes
        for _, piece in heapq.merge(*each, key=itemgetter(0)):
            if (left := left - len(piece)) < 0:
                return
            yield piece

    def _sizes(self, config: DataConfig) -> dict[str, Size]:
        specs = [spec for spec in source_specs(config) if spec.share]
        decoder = partial(_TextDecoder, template=_PlainChat, trains_on_all=config.train_on == "all")
        opener = self.enter_context(closing(SourceOpener(config, ByteTokenizer(), decoder)))
        for spec in (spec for spec in specs if spec.name not in self.sources):
            self.sources[spec.name] = TextSource(opener, spec, self._most_bytes)
        return {spec.name: self.sources[spec.name].size for spec in specs}

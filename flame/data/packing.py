"""How documents become rows. The stream asks this for all that differs between kinds of data."""

from collections.abc import Sequence

from flame.config.data import DataConfig
from flame.data.batch import Batch, Row, collate
from flame.data.lanes import Cursor, Feed, Ingredient, TextFeed
from flame.data.opening import SourceOpener
from flame.data.shard_feed import ShardFeed
from flame.data.shards import ShardSource
from flame.data.source import Source
from flame.data.tokenizer import Tokenizer


class Packing:
    """Of text: rows are full, and a document goes on in its lane's next row."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.config, self.tokenizer = config, tokenizer

    def describe(self) -> dict[str, str]:
        """What a saved position depends on, since it counts tokens."""
        return self.tokenizer.describe()

    def opener(self, lanes: int) -> SourceOpener:
        return SourceOpener(self.config, self.tokenizer, lanes)

    def is_ready(self, source: Source) -> bool:
        """Whether its documents need no work, and no waiting."""
        return source.is_ready

    def feed(self, ingredient: Ingredient, lane: int, lanes: int, cursor: Cursor) -> Feed:
        if isinstance(ingredient.source, ShardSource):
            return ShardFeed(ingredient.source, ingredient.seed, lane, lanes, cursor)
        return TextFeed(ingredient, self.tokenizer, lane, lanes, cursor)

    def collate(self, rows: dict[int, Row], sources: Sequence[str], bad_records: int) -> Batch:
        return collate(rows, self.config.seq_len, self.config.varlen, sources, bad_records)

"""Learning a byte-level BPE with the tokenizers library, in bounded memory, and writing it."""

import json
import logging
import string
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, trainers

from flame.data.tokenizers import chatml
from flame.data.tokenizers.saving import END_OF_TEXT, save_byte_level
from flame.errors import FlameError, UserError

logger = logging.getLogger(__name__)

RESERVED = (END_OF_TEXT, *chatml.TOKENS)
SMALLEST_VOCABULARY = 256 + len(RESERVED)
# Cuts text into the words that no token crosses. It is GPT-4's rule, but marks stay with their
# letters, as Indic scripts need, and digits go in twos, which suits a small vocabulary.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}{1,2}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each merge scans the words that have its pair, so in training a long run counts as several words.
_TRAINING_PATTERN = PATTERN.replace("+", "{1,64}").replace("*", "{0,64}")

# The library holds every distinct word, and its memory grows with them alone. Their cost is their
# bytes, and `_WORD_COST` more for each.
MOST_DISTINCT_BYTES, _WORD_COST = 32 << 20, 4
# Tables that leave only letters, and only punctuation, with spaces for the rest.
_KINDS = (string.ascii_letters.encode() + bytes(range(128, 256)), string.punctuation.encode())
_ONLY = [bytes(byte if byte in kept else 32 for byte in range(256)) for kept in _KINDS]
_SAMPLE_BYTES = 1 << 20


def train(pieces: Iterable[bytes], vocab_size: int) -> Tokenizer:
    """Learn merges from pieces of text, leaving room in `vocab_size` for the reserved tokens."""
    backend, wanted = Tokenizer(models.BPE()), vocab_size - len(RESERVED)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_TRAINING_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=wanted, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_within_memory(pieces), trainer)
    if (found := backend.get_vocab_size() + len(RESERVED)) < vocab_size:
        raise UserError(
            f"The text is enough for {found:,} tokens only, and --vocab_size is {vocab_size:,}. "
            "Lower it, or give more text."
        )
    return backend


def _within_memory(pieces: Iterable[bytes]) -> Iterator[str]:
    """Yield the pieces as text, until their distinct words are as many as memory allows.

    Text with no spaces gets there first, since nearly every clause of it is a new word.
    """
    seen, cost = set[bytes](), 0
    for piece in pieces:
        for table in _ONLY:
            new = set(piece.translate(table).split()) - seen
            seen |= new
            cost += sum(map(len, new)) + _WORD_COST * len(new)
        yield piece.decode()
        if cost > MOST_DISTINCT_BYTES:
            logger.info("The text has so many distinct words that no more is read, to save memory.")
            break
    logger.info("Learning the merges.")


def save(trained: Tokenizer, output: Path) -> Tokenizer:
    """Write the tokenizer with its reserved tokens last, and return it as it was written.

    The folder appears whole or not at all.
    """
    model = json.loads(trained.to_str())["model"]
    vocabulary = model["vocab"] | {
        token: n for n, token in enumerate(RESERVED, len(model["vocab"]))
    }
    merges, specials = list(map(tuple, model["merges"])), [END_OF_TEXT, *chatml.SPECIAL_TOKENS]
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
            save_byte_level(draft := Path(scratch, "draft"), vocabulary, merges, PATTERN, specials)
            backend = Tokenizer.from_file(str(path := draft / "tokenizer.json"))
            backend.add_tokens([AddedToken(tag, normalized=False) for tag in chatml.TAG_TOKENS])
            path.write_text(backend.to_str(pretty=True), encoding="utf-8")
            draft.rename(output)  # This fails if the folder has gained files meanwhile.
    except OSError as error:
        raise FlameError(f"Cannot write {output}: {error.strerror or error}.") from error
    return backend


def bytes_per_token(backend: Tokenizer, pieces: Iterable[bytes]) -> float:
    """How many bytes a token stands for, in the first MiB of the pieces."""
    texts, size = [], 0
    for piece in pieces:
        texts.append(piece.decode())
        if (size := size + len(piece)) >= _SAMPLE_BYTES:
            break
    return size / max(sum(map(len, backend.encode_batch_fast(texts))), 1)

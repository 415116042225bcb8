"""tiktoken encodings, by name or from a ranks file, and their Hugging Face equals."""

import base64
from collections.abc import Sequence
from pathlib import Path

import tiktoken

from flame.data.tokenizer import END_OF_TEXT, Tokenizer, save_byte_level, spell_bytes
from flame.errors import FlameError, UserError

# A ranks file holds neither the pattern that splits text nor the special tokens. These are the
# patterns of OpenAI's encodings; a file with one of their sizes is taken to be that encoding.
R50K_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
CL100K_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K_PATTERN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CL100K_SPECIALS = {
    END_OF_TEXT: 100257,
    "<|fim_prefix|>": 100258,
    "<|fim_middle|>": 100259,
    "<|fim_suffix|>": 100260,
    "<|endofprompt|>": 100276,
}
KNOWN_BY_SIZE = {
    50256: (R50K_PATTERN, {END_OF_TEXT: 50256}),
    50280: (R50K_PATTERN, {END_OF_TEXT: 50256}),
    100256: (CL100K_PATTERN, _CL100K_SPECIALS),
    199998: (O200K_PATTERN, {END_OF_TEXT: 199999, "<|endofprompt|>": 200018}),
}


class TiktokenTokenizer(Tokenizer):
    def __init__(self, name: str) -> None:
        self.name = name
        self._encoding = encoding = _load_encoding(name.removeprefix("tiktoken:"))
        self.vocab_size, self.eos_id = encoding.n_vocab, encoding.eot_token
        # The attributes that tiktoken's README gives for building one encoding from another.
        self._ranks, self._pattern = encoding._mergeable_ranks, encoding._pat_str
        by_id = {id_: token for token, id_ in reversed(encoding._special_tokens.items())}
        self._specials = {token: id_ for id_, token in sorted(by_id.items())}
        self._holes = set(range(self.vocab_size)).difference(self._ranks.values(), by_id)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return self._encoding.decode([id_ for id_ in ids if id_ not in self._holes])

    def vocabulary(self) -> dict[str, int]:
        named = {spell_bytes(token): rank for token, rank in self._ranks.items()} | self._specials
        # transformers numbers added tokens from the vocabulary's length, so it may have no holes.
        return named | {f"<|unused_{id_}|>": id_ for id_ in sorted(self._holes)}

    def save(self, folder: Path) -> None:
        # To Oniguruma, {1,3}+ repeats the group and $ ends any line; tiktoken means neither.
        pattern = self._pattern.replace("{1,3}+", "{1,3}").replace(r"\s++$", r"\s++\z")
        save_byte_level(folder, self.vocabulary(), self._merges(), pattern, list(self._specials))

    def _encode(self, text: str) -> list[int]:
        try:
            return self._encoding.encode_ordinary(text)
        except BaseException as error:
            # Its pattern overflows on about a million spaces in a row, and Rust then panics.
            if "StackOverflow" not in str(error):
                raise
        return self._encode(text[: len(text) // 2]) + self._encode(text[len(text) // 2 :])

    def _merges(self) -> list[tuple[str, str]]:
        """Every way to make a token from two others, since tiktoken merges by the result's rank."""
        ranks = self._ranks
        pairs = [
            (rank, ranks[token[:cut]], token[:cut], token[cut:])
            for token, rank in ranks.items()
            for cut in range(1, len(token))
            if token[:cut] in ranks and token[cut:] in ranks
        ]
        return [(spell_bytes(left), spell_bytes(right)) for _, _, left, right in sorted(pairs)]


def _load_encoding(name: str) -> tiktoken.Encoding:
    path = Path(name).expanduser()
    if path.is_file():
        ranks = _read_ranks(path)
        unknown = (CL100K_PATTERN, {END_OF_TEXT: max(ranks.values()) + 1})
        pattern, specials = KNOWN_BY_SIZE.get(len(ranks), unknown)
        return tiktoken.Encoding(
            path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials
        )
    if name not in (names := tiktoken.list_encoding_names()):
        raise UserError(
            f"tiktoken:{name} is neither a ranks file nor an encoding ({', '.join(names)})."
        )
    try:
        return tiktoken.get_encoding(name)
    except (OSError, ValueError) as error:
        raise FlameError(
            f"Cannot download the tiktoken encoding {name}: {error}. Without a network, "
            "give its ranks file: tiktoken:FILE."
        ) from error


def _read_ranks(path: Path) -> dict[bytes, int]:
    """tiktoken's own loader caches by file name, and would miss a change to the file."""
    ranks = {}
    lines = path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise UserError(
                    f"{path}, line {number}: a ranks file has a base64 token and a rank a line."
                ) from None
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise UserError(f"{path} must rank all 256 single bytes, or some text has no tokens.")
    if len(set(ranks.values())) < len(ranks):
        raise UserError(f"{path} gives two tokens the same rank.")
    return ranks

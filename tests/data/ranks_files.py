"""Ranks files of the sizes that Llama's have."""

import base64
from itertools import islice, product


def llama_ranks_file(path, size):
    """Every byte, every pair, and then triples of printable ASCII."""
    tokens = [bytes(each) for length in (1, 2) for each in product(range(256), repeat=length)]
    tokens += map(bytes, islice(product(range(32, 127), repeat=3), size - len(tokens)))
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    path.write_bytes(b"".join(lines))
    return path

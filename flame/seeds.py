"""Seeds that depend on a name, and not on how many numbers were drawn before."""

import hashlib


def derive_seed(seed: int, *names: object) -> int:
    digest = hashlib.blake2b(repr((seed, *names)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1

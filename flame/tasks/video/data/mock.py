"""Seeded latents and embeddings in place of clips. No encoder is needed for them."""

from functools import partial

import numpy as np

from flame.data.shuffle import hash_seed
from flame.data.stream.fingerprint import digest_of
from flame.data.stream.source import Identity
from flame.tasks.video.config import Bucket
from flame.tasks.video.data.rows import EncodedClip, EncodedSource, normal_values
from flame.tasks.video.data.sources import ClipSource
from flame.tasks.video.data.store import Arrays
from flame.tasks.video.wan_config import Wan

CLIPS_A_BUCKET = 16
_LONGEST_CAPTION = 24


def mock_source(source: ClipSource, wan: Wan, caption_tokens: int, role: str) -> EncodedSource:
    examples = []
    for bucket in source.buckets:
        for number in range(CLIPS_A_BUCKET):
            digest = digest_of("mock", role, bucket, number)
            examples.append(
                EncodedClip(digest, bucket, partial(_load, digest, bucket, wan, caption_tokens))
            )
    identity = Identity(digest_of([example.digest for example in examples]), len(examples))
    return EncodedSource(source.spec.name, source.spec.share, examples, identity)


def _load(digest: str, bucket: Bucket, wan: Wan, caption_tokens: int) -> Arrays:
    mean = normal_values(hash_seed(digest, "mean"), wan.latent_shape(bucket))
    tokens = 1 + hash_seed(digest, "tokens") % min(caption_tokens, _LONGEST_CAPTION)
    text = normal_values(hash_seed(digest, "text"), (tokens, wan.text_width))
    return {"mean": mean, "std": np.zeros_like(mean), "text": text}

"""From sources of clips to what a stream draws from. The ranks share the reading."""

import logging
from collections import Counter
from collections.abc import Sequence

from flame.checkpoint.matching import some
from flame.config.data import DataConfig
from flame.data.stream.fingerprint import NAMED_FILES, digest_of
from flame.data.stream.source import Identity
from flame.engine.world import World
from flame.tasks.video.data.clip import refuse_faults
from flame.tasks.video.data.rows import EncodedClip, EncodedSource
from flame.tasks.video.data.sources import ClipSource
from flame.tasks.video.data.store import Store
from flame.tasks.video.data.survey import Surveyed, survey
from flame.tasks.video.encoding import Encoding

logger = logging.getLogger(__name__)


def survey_together(
    source: ClipSource, config: DataConfig, store: Store, world: World
) -> tuple[list[Surveyed], list[str]]:
    """Collective: the clips that can be trained on, and what is wrong with the others."""
    own = world.together(lambda: survey(source, config, store, world.rank, world.size))
    found = [clip for _, clip in sorted(e for part in world.share(own) for e in part.items())]
    clips = [clip for clip in found if isinstance(clip, Surveyed)]
    faults = [fault for fault in found if isinstance(fault, str)]
    if not clips:
        refuse_faults(faults, 0)
    counts = Counter(clip.bucket for clip in clips)
    sizes = ", ".join(f"{counts[bucket]} at {bucket}" for bucket in source.buckets)
    logger.info("%s: %d clips: %s.", source.spec.name, len(clips), sizes)
    if hdr := [clip.name for clip in clips if clip.is_hdr]:
        logger.warning(
            "HDR is not tone-mapped, so these clips are learnt with pale colours: %s. Convert "
            "them to SDR.",
            some(hdr),
        )
    return clips, faults


def skip_faults(faults: Sequence[str], budget: int) -> None:
    """A clip that is both trained and validated on counts once."""
    distinct = list(dict.fromkeys(faults))
    refuse_faults(distinct, budget)
    for fault in distinct:
        logger.warning("Skipped: %s.", fault)


def encoded_source(
    source: ClipSource, clips: list[Surveyed], skipped: int, encoding: Encoding
) -> EncodedSource:
    digests = [digest_of(c.content, c.caption, c.bucket, source.reshape_mode) for c in clips]
    pairs = list(zip(clips, digests, strict=True))
    identity = Identity(
        digest_of(digests),
        units=len(clips),
        file_count=len(clips),
        total_bytes=sum(clip.byte_count for clip in clips),
        files=[[clip.name, clip.byte_count, digest] for clip, digest in pairs[:NAMED_FILES]],
        bad=skipped,
    )
    examples = [EncodedClip(digest, c.bucket, encoding.loader(source, c)) for c, digest in pairs]
    return EncodedSource(source.spec.name, source.spec.share, examples, identity)

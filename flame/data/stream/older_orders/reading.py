"""How files were read under each version."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from flame.data.formats.masks import mask_fields
from flame.data.formats.records import ReadContext

logger = logging.getLogger(__name__)


def as_of_version(context: ReadContext, version: int) -> ReadContext:
    if version < 3:
        context = replace(context, decoder=replace(context.decoder, mask_fields=_ignore_masks))
    return replace(context, by_stored_size=version < 2)


def _ignore_masks(names: Iterable[str]) -> list[str]:
    if found := mask_fields(names):
        _warn_once(tuple(found))
    return []


@cache
def _warn_once(names: tuple[str, ...]) -> None:
    logger.warning(
        "The fields %s have no effect, since this run's order of the data is from before flame "
        "read them. To apply them, leave training.data_order unset, and in a resumed run start the "
        "data afresh with --checkpoint.exclude_from_loading dataloader.",
        ", ".join(names),
    )

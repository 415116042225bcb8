"""Copying a run's export to the object store that has its checkpoints."""

import json
import logging
from contextlib import suppress
from pathlib import Path

from flame.checkpoint import bucket
from flame.checkpoint.folder import SUPERSEDED, set_aside
from flame.checkpoint.url import Url
from flame.files import files_below
from flame.run_folder import EXPORT_RECORD, read_record

logger = logging.getLogger(__name__)


def upload_export(run: Path, checkpoints: Url) -> None:
    """To export/step-N, unless it is there. Whatever else has that name is set aside."""
    record = read_record(run / EXPORT_RECORD)
    target = checkpoints / "export" / f"step-{record['origin']['step']}"
    bucket.remove_leftovers(target.parent)
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):  # Not there, or not ours.
        if json.loads((target / EXPORT_RECORD).read_bytes())["origin"] == record["origin"]:
            return
    if target.is_dir():
        logger.warning("What %s held is now in %s.", target, set_aside(target, SUPERSEDED))
    bucket.begin(target)
    # The record lists config.json last, so nothing loads before the weights are there.
    for name in files_below(run, [*record["files"], EXPORT_RECORD]):
        (target / name).upload(run / name)
    bucket.commit(target)
    logger.info("Uploaded the export to %s.", target)

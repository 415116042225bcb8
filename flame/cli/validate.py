"""`flame validate`: the held-out loss of a run's step, with no training."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from flame.checkpoint.store import locate
from flame.cli.arguments import add_step
from flame.config import flags
from flame.config.keys import KEYS
from flame.config.loading import load_config, load_settings
from flame.config.paths import expand_location
from flame.config.stages import keys_reset_by
from flame.config.writing import by_dotted_key, to_toml
from flame.data.sources.held_out import check_held_out
from flame.errors import UserError
from flame.export.source import ExportSource, find_source
from flame.launch.launcher import launch

RANK_MODULE = "flame.tools.validate"
DESCRIPTION = """Print a step's held-out loss as JSON, with the recipe that trained that step. Job
flags such as --validation.dataset change it. Launch it as you would a job: it reads NGPU."""
# Keys of the run that say where and how it was launched.
_LEFT_BEHIND = (
    *("job.config_file", "job.time_limit", "job.debug_rank", "job.max_restarts"),
    *("checkpoint.", "parallelism.", "training.stop_at_step", "training.global_batch_size"),
    # Each has a rival, and no part in validation.
    *("lr_scheduler.", "training.tokens", "training.epochs"),
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="flame validate",
        usage="flame validate RUN [--step N] [validation flags]",
        description=DESCRIPTION,
        allow_abbrev=False,
    )
    parser.add_argument("run", type=expand_location, metavar="RUN", help="as flame export's --path")
    add_step(parser)
    pairs, rest = flags.split_flags(argv)
    arguments = parser.parse_args(rest)
    source = find_source(locate(arguments.run), arguments.step)
    settings = _settings_of(source, reset=keys_reset_by(dict(pairs)))
    with tempfile.TemporaryDirectory() as private:
        recipe = Path(private, "job.toml")
        recipe.write_text(to_toml(load_settings(None, settings)), encoding="utf-8")
        argv = [f"--job.config_file={recipe}", *flags.job_flags(argv)]
        config = load_config(argv)
        if not config.validation.dataset:
            raise UserError(f"{source.run} has no held-out data. Give --validation.dataset.")
        check_held_out(config.training, config.validation)
        return launch(config, RANK_MODULE, argv)


def _settings_of(source: ExportSource, reset: list[str]) -> dict[str, Any]:
    if not source.state:
        raise UserError(f"{source.checkpoint} is no step that flame trained. Choose another.")
    flat = by_dotted_key(source.state["config"])
    kept = {
        n: v for n, v in flat.items() if n in KEYS and not n.startswith((*_LEFT_BEHIND, *reset))
    }
    start = {"enable_checkpoint": False, "initial_load_path": str(source.checkpoint)}
    return kept | {f"checkpoint.{key}": value for key, value in start.items()}

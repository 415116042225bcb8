"""`flame upcycle`: turn a dense model into a mixture of experts with the same logits."""

import argparse
import os
import shlex
from pathlib import Path

from flame.cli.arguments import add_step, add_trust, require_free, within
from flame.config.files import local_path
from flame.errors import UserError
from flame.families.model_config import HUB_ID
from flame.log import announce_loading
from flame.tools.results import exported

DESCRIPTION = """Write a dense model as the stock mixture of experts that has the same logits. Each
expert is a copy of its block's MLP, beside a new router. The folder serves as model.pretrained."""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("flame upcycle", description=DESCRIPTION, allow_abbrev=False)
    add, count = parser.add_argument, within(int, 1, 4096)
    add("--model", required=True, metavar="M", help="a Hugging Face folder or hub id, or a run")
    add("--experts", type=count, required=True, metavar="E", help="in each block")
    add("--active", type=count, required=True, metavar="K", help="for each token, from 2 to E")
    add("--output", type=local_path, required=True, metavar="DIR", help="a new folder")
    add("--seed", type=within(int, 0, 2**63), default=0, help="of the routers; default: 0")
    add("--language_model_only", action="store_true", help="drop the rest, such as a vision tower")
    add_step(parser)
    add_trust(parser)
    args = parser.parse_args(argv)
    if args.active > args.experts:
        raise UserError(f"--active is {args.active}, but there are only {args.experts} --experts.")
    if args.active == 1:
        raise UserError(
            "With --active 1, the chosen expert's weight has to be 1 to keep the model's logits, "
            "so the loss could never train the router. Use --active 2 or more."
        )
    require_free(output := args.output.resolve(), (".export.partial", ".export.lock"))
    source = _model(args.model, args.step, trusted := args.trust_remote_code)
    announce_loading()
    from flame.tools.upcycle.writing import upcycle

    upcycle(source, args.experts, args.active, output, args.seed, trusted, args.language_model_only)
    print(f"Train it by --model.pretrained {shlex.quote(str(output))}")
    return 0


def _model(name: str, step: int | None, trusted: bool) -> str:
    """A hub id as it is, or else the folder of a model, which a run exports now if it has to."""
    # A mistyped exp/name would pass for a hub id.
    if step is None and HUB_ID.fullmatch(name) and not os.path.exists(name.partition("/")[0]):
        return name
    folder = exported.ensure_export(exported.choose(Path(name).expanduser(), step), trusted)
    if (folder / "adapter_config.json").is_file():
        raise UserError(
            f"{name} is a LoRA adapter. Run flame export --lora merged, and upcycle what it writes."
        )
    return str(folder.resolve())

"""Where a run finds its pipeline's files, and what it stores so that an export finds them too.

The quickstart's pipeline is built here and not downloaded: diffusers' own classes at a tiny size.
Its transformer and text encoder are random. Its VAE is set by hand to keep a thumbnail of each
frame, so that a sample shows what the transformer has learnt.
"""

import json
import math
import shutil
import string
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from flame.errors import UserError
from flame.run_folder import PIPELINE_INDEX
from flame.seeds import seeded
from flame.tasks.video.cache import LatentCache
from flame.tasks.video.wan.config import (
    BUILTIN_PIPELINE,
    BUILTIN_SCHEDULER,
    BUILTIN_TRANSFORMER,
    COMPONENTS,
    Wan,
    WanFiles,
)

ORIGIN = "pipeline_origin.json"
ORIGIN_VERSION = 1

# Part of the built-in pipeline's folder name. Raise it when that pipeline changes.
BUILTIN_VERSION = 1
# The words of the built-in clips' captions, which the tokenizer has a token each for.
WORDS = "a red green blue square moves right up left down"
_VAE_WIDTH = 8
# A fourth channel holds this beside the colours, which makes a norm all but a constant factor.
_BALLAST = 1000.0
# Colours are moved up by this, to where SiLU is all but straight.
_OFFSET = 10.0


def component_files(files: WanFiles, cache: LatentCache, *components: str) -> Path:
    """Return the pipeline's folder, with at least these components: fetched, or else built."""
    if files.source != BUILTIN_PIPELINE:
        return files.download(*components)
    folder = cache.folder / f"builtin-wan-{BUILTIN_VERSION}"
    if not folder.is_dir():
        partial = cache.partial()
        try:
            partial.mkdir(parents=True)
            save_builtin_pipeline(partial)
            partial.rename(folder)
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            if not folder.is_dir():  # Otherwise another process was quicker.
                raise cache.unwritable(error) from error
    return folder


def store_pipeline_assets(folder: Path, wan: Wan, cache: LatentCache) -> None:
    """Write what an export needs. A real text encoder has gigabytes, so only its place is noted."""
    pipeline = component_files(wan.files, cache)
    if wan.files.source == BUILTIN_PIPELINE:
        copy_components(pipeline, folder, COMPONENTS)
    else:
        shutil.copyfile(pipeline / PIPELINE_INDEX, folder / PIPELINE_INDEX)
        (folder / "transformer").mkdir()
        (folder / "transformer/config.json").write_text(json.dumps(wan.transformer, indent=2))
    origin = {"format_version": ORIGIN_VERSION, **vars(wan.files)}
    (folder / ORIGIN).write_text(json.dumps(origin, indent=1) + "\n", encoding="utf-8")


def stored_origin(assets: Path) -> WanFiles:
    """Read where a run's pipeline came from, as `store_pipeline_assets` noted it."""
    try:
        origin = json.loads((assets / ORIGIN).read_bytes())
        if origin["format_version"] > ORIGIN_VERSION:
            raise UserError(f"{assets / ORIGIN} was written by a newer flame. Upgrade flame.")
        return WanFiles(origin["source"], origin["commit"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Could not read {assets / ORIGIN}: {error}. Restore it.") from error


def copy_components(pipeline: Path, target: Path, components: tuple[str, ...]) -> None:
    """Copy components' bytes alone: the hub's cache holds links, to files that may be read-only."""
    shutil.copyfile(pipeline / PIPELINE_INDEX, target / PIPELINE_INDEX)
    for name in components:
        (target / name).mkdir()
        for path in (pipeline / name).iterdir():
            if path.is_file() and not path.name.startswith("."):
                shutil.copyfile(path, target / name / path.name)


def save_builtin_pipeline(folder: Path) -> None:
    """Write the quickstart's pipeline. Its tokenizer spells all but `WORDS` in ASCII characters."""
    import diffusers
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    library: Any = diffusers
    tokens = ["<pad>", "</s>", "<unk>", "\u2581", *string.printable.strip()]
    tokens += sorted(f"\u2581{word}" for word in WORDS.split())
    sizes: dict[str, Any] = {"d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    config = UMT5Config(vocab_size=len(tokens), d_model=BUILTIN_TRANSFORMER["text_dim"], **sizes)
    with seeded(0):
        pipeline = library.WanPipeline(
            tokenizer=T5Tokenizer(vocab=[(token, -1.0) for token in tokens], extra_ids=0),
            text_encoder=UMT5EncoderModel(config),
            transformer=library.WanTransformer3DModel(**BUILTIN_TRANSFORMER),
            vae=_thumbnail_vae(library.AutoencoderKLWan),
            scheduler=library.UniPCMultistepScheduler(**BUILTIN_SCHEDULER),
        )
    pipeline.save_config(folder)
    for name in ("scheduler", "tokenizer", "transformer", "vae"):
        getattr(pipeline, name).save_pretrained(folder / name)
    # transformers' save_pretrained writes nothing on ranks other than 0.
    config.save_pretrained(folder / "text_encoder")
    weights = {name: p.detach() for name, p in pipeline.text_encoder.named_parameters()}
    save_file(weights, folder / "text_encoder/model.safetensors", metadata={"format": "pt"})
    for path in folder.rglob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes its files private.


@torch.no_grad()
def _thumbnail_vae(kind: Any) -> Any:
    """Return a VAE whose latents are each frame's colours, averaged over 8 x 8 pixels."""
    vae = kind(
        base_dim=_VAE_WIDTH,
        z_dim=3,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=[-0.7] * 3,
        latents_std=[0.35] * 3,
    )
    for name, module in vae.named_modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            _hand_colours_on(name, module)
    for half in (vae.encoder, vae.decoder):
        half.conv_in.bias[:3] = _OFFSET
        half.conv_in.bias[3] = _BALLAST
        half.norm_out.gamma.fill_(_BALLAST / math.sqrt(_VAE_WIDTH))
        half.conv_out.weight[3:] = 0
        half.conv_out.bias[:3] = -_OFFSET
    vae.quant_conv.bias[3:] = -10  # The logarithm of the posterior's variance.
    return vae


def _hand_colours_on(name: str, layer: Any) -> None:
    """Set a convolution to pass its first four channels through, or zero if it ends a residual."""
    weight = layer.weight.zero_()
    layer.bias.zero_()
    if name.endswith((".conv2", ".proj")):  # The end of a residual branch.
        return
    # A convolution in time sees the present last. The decoder's makes two frames of one.
    taps = weight[:, :, -1] if weight.ndim == 5 else weight
    doubles = name.startswith("decoder") and name.endswith("time_conv")
    for part in taps.chunk(2 if doubles else 1):
        for channel in range(min(4, *part.shape[:2])):
            if layer.stride[-1] == 2:
                part[channel, channel, :2, :2] = 1 / 4
            else:
                part[channel, channel, part.shape[2] // 2, part.shape[3] // 2] = 1

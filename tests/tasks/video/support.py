"""A tiny random Wan pipeline, clips for it, and its loss as plain diffusers computes it."""

import gc
import string
from collections import Counter
from contextlib import closing
from functools import wraps
from unittest.mock import patch

import pytest
import torch

from flame.config.loading import load_config
from flame.engine.run import run_job
from flame.errors import FlameError
from tests.support.jobs import flags, make_trainer, trace_rank
from tests.support.ranks import run_ranks
from tests.tasks.video.clips import lossless, picture, pixels, write

SHIFT, TOKENS = 3.0, 24
# The pipeline has to clean the first two captions, and to cut the last.
CLIPS = {
    "salt &amp;amp; pepper": pixels(0, 5, 16, 32),
    "a caf\u00c3\u00a9": pixels(1, 5, 16, 32),
    "an image": pixels(2, 1, 32, 32),
    "upright": pixels(3, 5, 32, 16),
    "a caption that goes on for longer than the rest": pixels(4, 5, 16, 32),
    "another image": pixels(5, 1, 32, 32),
}
LORA = {"lora__rank": 4, "lora__alpha": 12, "lora__target_modules": "blocks.*(to_q|to_v|to_out.0)"}


def save_pipeline(folder):
    import diffusers
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", "é", *string.printable.strip()]
    text = UMT5Config(
        vocab_size=len(pieces), d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2
    )
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [0.5, 0.2, 0.3, 0.4]}
    vae = diffusers.AutoencoderKLWan(4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=2, rope_max_seq_len=32, **sizes
    )
    with torch.no_grad():
        vae.quant_conv.bias[4:] = -40  # A posterior so narrow that its mean can stand for a draw.
        # Like a trained model's, its norms have weights other than 1.
        for name, parameter in transformer.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter) * ("norm" in name)
    diffusers.WanPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=UMT5EncoderModel(text),
        transformer=transformer,
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=SHIFT
        ),
    ).save_pretrained(folder, max_shard_size="40KB")


def save_clips(folder):
    for number, (caption, frames) in enumerate(CLIPS.items()):
        media = {"png": picture(frames[0])} if len(frames) == 1 else {"mp4": lossless(frames)}
        write(folder, {f"{number}.{kind}": c for kind, c in (media | {"txt": caption}).items()})
    return folder


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("video")
    save_pipeline(folder / "wan")
    save_clips(folder / "clips")
    return folder


def video_job(home, run="run", **settings):
    defaults = {
        "job__task": "flow_matching",
        "job__dump_folder": home / run,
        "model__pretrained": home / "wan",
        "video__buckets": "[[5, 16, 32], [5, 32, 16], [1, 32, 32]]",
        "video__caption_tokens": TOKENS,
        "video__cache_folder": home / "cache",
        "training__dataset": home / "clips",
        "training__global_batch_size": 6,
        "training__batch_size": 6,
        "training__steps": 4,
        "optimizer__lr": 1e-2,
        "lr_scheduler__warmup_steps": 1,
        "metrics__log_freq": 1,
    }
    return flags(**defaults | settings)


def in_ranks(count, actions):
    """Each (function, *arguments) in turn, in ranks that import diffusers once for all.

    Returns, by the action's name, each rank's result.
    """
    results = run_ranks(count, _act, actions, init_group=False)
    return {name: [result[name] for result in results] for name in actions}


def _act(actions):
    return {name: function(*arguments) for name, (function, *arguments) in actions.items()}


trace = trace_rank


def first_rows(argv):
    trainer = make_trainer(argv)
    with closing(trainer.dataloader):
        (rows,) = trainer.dataloader.next(lambda: False).microsteps
    return rows


def train(argv, is_stopping=lambda: False):
    """The exit status or the error, and a count of what the encoders were asked to do."""
    from diffusers import AutoencoderKLWan
    from transformers import UMT5EncoderModel

    from flame.engine.trainer import Trainer

    gc.freeze()  # So that collections and the count of encoders pass the libraries by.
    counts = Counter()
    encoders = (AutoencoderKLWan, UMT5EncoderModel)

    def counted(owner, method, name, amount=lambda: 1):
        original = getattr(owner, method)

        @wraps(original)
        def counting(*args, **kwargs):
            counts[name] += amount()
            return original(*args, **kwargs)

        return patch.object(owner, method, counting)

    def alive():
        return sum(type(thing) in encoders for thing in gc.get_objects())

    with (
        counted(AutoencoderKLWan, "encode", "clips"),
        counted(UMT5EncoderModel, "forward", "captions"),
        counted(AutoencoderKLWan, "from_pretrained", "vae loads"),
        counted(UMT5EncoderModel, "from_pretrained", "text encoder loads"),
        counted(Trainer, "steps", "encoders in memory", alive),
    ):
        try:
            return run_job(load_config(argv), lambda: False, is_stopping), dict(+counts)
        except FlameError as error:
            return error, dict(+counts)


def plain_pipeline(folder, dtype=torch.float32):
    from diffusers import WanPipeline

    pipeline = WanPipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def plain_loss(pipeline, transformer, rows):
    """From the clips' own pixels and captions. Of flame's rows it takes the noise and its level."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler, vae = FlowMatchEulerDiscreteScheduler(shift=SHIFT), pipeline.vae
    mean, std = (
        torch.tensor(vae.config[f"latents_{n}"]).view(-1, 1, 1, 1) for n in ("mean", "std")
    )
    with torch.no_grad():
        encoded = {
            caption: (vae.encode(_as_video(pipeline, frames)).latent_dist.mode() - mean) / std
            for caption, frames in CLIPS.items()
        }
    losses = []
    for known, noise, sigma in zip(rows["latents"], rows["noise"], rows["sigmas"], strict=True):
        fitting = [c for c, latents in encoded.items() if latents.shape[1:] == known.shape]
        caption = min(fitting, key=lambda c: (encoded[c] - known).norm())
        with torch.no_grad():
            text, _ = pipeline.encode_prompt(caption, max_sequence_length=TOKENS)
        clean = encoded.pop(caption)
        timestep = scheduler.timesteps[(scheduler.sigmas - sigma).abs().argmin()][None]
        noisy = scheduler.scale_noise(clean, timestep, noise[None])
        flow = transformer(noisy, timestep, text).sample
        losses.append(torch.nn.functional.mse_loss(flow, noise - clean))
    return torch.stack(losses).mean()


def _as_video(pipeline, frames):
    from PIL import Image

    return pipeline.video_processor.preprocess_video([Image.fromarray(frame) for frame in frames])

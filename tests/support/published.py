"""The sizes of the published models that shipped recipes name, so that no test needs the hub."""

import json

QWEN3_8B = {"model_type": "qwen3", "num_hidden_layers": 36, "num_key_value_heads": 8}
QWEN3_8B |= {"intermediate_size": 12288}
SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
SO400M |= {"num_attention_heads": 16, "image_size": 384, "patch_size": 14}
# The rest are diffusers' defaults.
WAN_1_3B = {
    "model_index.json": {"_class_name": "WanPipeline"},
    "transformer/config.json": {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "vae/config.json": {},
    "scheduler/scheduler_config.json": {"use_flow_sigmas": True, "flow_shift": 3.0},
}


def _written(folder, files):
    for name, fields in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(fields))
    return folder


def vision_8b_settings(folder):
    encoder = {"model_type": "siglip", "vision_config": SO400M}
    return {
        "model__pretrained": _written(folder / "language", {"config.json": QWEN3_8B}),
        "model__tokenizer_path": "bytes",
        "vision__encoder": _written(folder / "encoder", {"config.json": encoder}),
    }


def wan_settings(folder):
    return {"model__pretrained": _written(folder / "wan", WAN_1_3B)}

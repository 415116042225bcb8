import re

import pytest
import torch
from safetensors.torch import load_file

from flame.config.loading import load_config
from flame.engine.preflight import preflight
from flame.errors import UserError
from tests.models.architectures import MIXTURES
from tests.models.flatness import BASE, DEEPER, OPTIMIZERS, SIZES, TYPES, WIDER, departures
from tests.support.jobs import (
    TINY,
    curve,
    flags,
    make_trainer,
    run_logged,
    run_tiny,
    tiny_job,
    trace_job,
    trace_rank,
)
from tests.support.marks import exhaustive, tiers
from tests.support.reference import (
    assert_same_training,
    documents_of_steps,
    stock_loss,
    stock_model,
)

SHORT = {"training__steps": 4, "training__seq_len": 16, "training__global_batch_size": 4}
SCALED = {"scaling__base_width": 16, "scaling__base_depth": 2}
BY_ROLE = {
    "init__embedding_std": 0.5,
    "init__head_std": 0.01,
    "init__hidden_gain": 0.7,
    "optimizer__embedding_lr_scale": 8,
    "optimizer__head_lr_scale": 0.5,
}
TIED = TINY | {"tie_word_embeddings": True}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 4, "n_head": 4, "vocab_size": 257}
GPT2 |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
GEMMA = TIED | {"model_type": "gemma2", "final_logit_softcapping": None}
MIXTURE = TINY | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
MIXTURE |= {"moe_intermediate_size": 16}
# Each model, and the modules of a block whose results join the residual stream.
MODELS = {
    "llama": (TINY | {"attention_bias": True}, ["self_attn", "mlp"]),
    "tied": (TIED, ["self_attn", "mlp"]),
    "gpt2": (GPT2, ["attn.c_proj", "mlp"]),
    "gemma2": (GEMMA, ["post_attention_layernorm", "post_feedforward_layernorm"]),
    "mixture": (MIXTURE, ["self_attn", "mlp"]),
}
# Large enough that a wrong epsilon or decay changes the losses.
LR, EPS, DECAY = 1e-2, 1e-3, 2.0


def first_weights(folder, fields, **settings):
    trainer = make_trainer(tiny_job(folder, fields, **settings))
    trainer.dataloader.close()
    return {name: tensor.clone() for name, tensor in trainer.model.tensors().items()}


def completep(name, weights, w, d, optimizer):
    """The paper's model, with its multipliers in the forward pass, and torch's optimizer for it."""
    fields, branches = MODELS[name]
    model, groups = stock_model(fields, weights), []

    def times(m):
        return lambda _, args, out: (out[0] * m, *out[1:]) if type(out) is tuple else out * m

    model.lm_head.register_forward_hook(times(1 / w))
    if name == "gemma2":  # The base's own multiplier is the root of its own width.
        model.get_input_embeddings().register_forward_hook(times(w**-0.5))
    for path, module in model.named_modules():
        if re.sub(r".*\.\d+\.", "", path) in branches:
            module.register_forward_hook(times(1 / d))
    for path, parameter in model.named_parameters():
        is_in_block, is_matrix = bool(re.search(r"\.\d+\.", path)), parameter.ndim > 1
        hidden = w if is_in_block and is_matrix else 1
        # GPT-2's own rule divides these by the root of the depth, which is to be the base's.
        parameter.data *= hidden**-0.5 * (d**0.5 if path.endswith("c_proj.weight") else 1)
        shrinks = (1 if path.endswith(".gate.weight") else w) * (d if is_in_block else 1)
        decay = DECAY * is_matrix * hidden / (shrinks if optimizer == "Adam" else 1)
        own = {"lr": LR / hidden, "eps": EPS / shrinks, "weight_decay": decay}
        groups.append({"params": [parameter], **own})
    return model, getattr(torch.optim, optimizer)(groups, betas=(0.9, 0.95))


@pytest.mark.parametrize(
    ("name", "optimizer", "w", "d"),
    tiers(
        quick={"llama": ("llama", "AdamW", 4, 2), "tied": ("tied", "Adam", 4, 2)},
        slow={name: (name, "AdamW", 4, 2) for name in ("gpt2", "gemma2", "mixture")},
        exhaustive={f"{name}, smaller": (name, "AdamW", 0.5, 1 / 3) for name in MODELS},
    ),
)
def test_folded_multipliers_train_as_explicit_ones_do(tmp_path, name, optimizer, w, d):
    settings = SHORT | {"training__max_norm": 0, "moe__balance": "none", "optimizer__lr": LR}
    settings |= {"optimizer__eps": EPS, "optimizer__weight_decay": DECAY}
    settings |= {"lr_scheduler__warmup_steps": 0, "lr_scheduler__decay_type": "constant"}
    settings |= {"scaling__base_width": round(64 / w), "scaling__base_depth": round(4 / d)}
    model, stock = completep(name, first_weights(tmp_path, MODELS[name][0]), w, d, optimizer)
    argv, losses = tiny_job(tmp_path, MODELS[name][0], optimizer__name=optimizer, **settings), []
    for documents in documents_of_steps(argv, 4):
        stock.zero_grad()
        (loss := stock_loss(model, documents)).backward()
        stock.step()
        losses.append(loss.item())
    assert trace_rank(argv).losses == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize(("model", "optimizer"), [(TIED, "AdamW"), (MIXTURE, "Muon")])
def test_at_the_base_size_nothing_changes(tmp_path, model, optimizer):
    argv = tiny_job(tmp_path, model, optimizer__name=optimizer, **SHORT)
    plain = trace_rank(argv)
    scaled = trace_rank([*argv, *flags(scaling__base_width=64, scaling__base_depth=4)])
    assert (scaled.losses, scaled.norms) == (plain.losses, plain.norms)
    assert all(torch.equal(scaled.weights[name], w) for name, w in plain.weights.items())


@pytest.mark.parametrize(
    ("model_type", "optimizer", "sizes"),
    [
        pytest.param("llama", "AdamW", [WIDER[-1], DEEPER[-1]], marks=pytest.mark.slow),
        pytest.param("qwen3", "Muon", [WIDER[1]], marks=pytest.mark.slow),
        *(exhaustive(each, optimizer, SIZES) for each in TYPES for optimizer in OPTIMIZERS),
    ],
)
def test_activations_and_their_changes_keep_their_size(tmp_path, model_type, optimizer, sizes):
    job = tmp_path, model_type, optimizer
    assert max(departures(*job, sizes, BASE).values()) < 2
    assert min(departures(*job, [s for s in sizes if max(s) >= 4 and min(s) == 1]).values()) > 3


def mesh(**degrees):
    return {f"parallelism__{axis}_parallel_degree": n for axis, n in degrees.items()}


@pytest.mark.parametrize(
    ("model", "optimizer", "ranks", "layout"),
    tiers(
        quick={},
        slow={"tensor": (TIED, "Muon", 2, mesh(tensor=2))},
        exhaustive={
            "tensor, pipeline": (TIED, "Muon", 4, mesh(tensor=2, pipeline=2)),
            "sharded": (GEMMA, "AdamW", 2, {}),
            "derived pipeline": (GEMMA, "AdamW", 2, mesh(pipeline=2)),
            "context": (TINY, "AdamW", 2, mesh(context=2)),
            "experts": (MIXTURES["deepseek_v3"], "Muon", 2, mesh(expert=2)),
            "experts, tensor": (MIXTURE, "AdamW", 2, mesh(expert=2, tensor=2)),
        },
    ),
)
def test_every_layout_has_one_loss_curve(tmp_path, model, optimizer, ranks, layout):
    argv = tiny_job(tmp_path, model, optimizer__name=optimizer, **SHORT | SCALED | BY_ROLE)
    found, alone = trace_job([*argv, *flags(**layout)], ranks), trace_job(argv)
    assert all(torch.equal(found.weights[name], w) for name, w in alone.weights.items())
    assert_same_training(found, alone)


def test_init_sets_each_role_at_the_base_size(tmp_path):
    weights = first_weights(tmp_path, MIXTURE, init__output_scale=0.5, **SCALED | BY_ROLE)
    expected = {
        "embed_tokens": 0.5,
        "lm_head": 0.01 / 4,
        "q_proj": 0.7 / 8,
        "gate_up_proj": 0.7 / 8,
        "o_proj": 0.7 / 8 * 0.5 / 2,
        "down_proj": 0.7 / 4 * 0.5 / 2,
        "mlp.gate.": 0.08 / 2,
    }
    for part, std in expected.items():
        values = torch.cat([w.flatten() for name, w in weights.items() if part in name])
        assert values.std().item() == pytest.approx(std, rel=0.06), part
    assert all((w == 1).all() for name, w in weights.items() if "norm" in name)


@pytest.mark.parametrize("fields", [TIED, exhaustive(GEMMA), exhaustive(GPT2)])
def test_a_tied_model_starts_as_an_untied_one_would(tmp_path, fields):
    model = stock_model(fields, first_weights(tmp_path, fields, init__output_scale=0, **BY_ROLE))
    result = model(torch.arange(64)[None], output_hidden_states=True)
    first, *later = result.hidden_states[:-1]
    assert first.std().item() == pytest.approx(0.5 * (2**0.5 if fields is GPT2 else 1), rel=0.05)
    assert all(torch.equal(each, first) for each in later)
    assert result.logits[..., 64:].std().item() == pytest.approx(0.01 * 64**0.5, rel=0.05)


def test_rates_by_role_multiply_those_of_groups(tmp_path):
    settings = {"optimizer__groups": '[{"match": "embed|q_proj", "lr_scale": 2}]'}
    settings |= {"optimizer__embedding_weight_decay": 0, "optimizer__head_weight_decay": 0.3}
    settings |= {"optimizer__output_lr_scale": 3, "optimizer__vector_lr_scale": 5}
    settings |= {"optimizer__router_lr_scale": 7, "optimizer__eps": 1e-20}
    settings |= {"lr_scheduler__warmup_steps": 0, "lr_scheduler__decay_type": "constant"}
    trainer = make_trainer(tiny_job(tmp_path, MIXTURE, **SHORT | SCALED | BY_ROLE | settings))
    before = {name: tensor.clone() for name, tensor in trainer.model.tensors().items()}
    list(trainer.steps(1))
    trainer.dataloader.close()
    # The rate's multiple, and the share of the weight that a step at a rate of 1 takes off.
    expected = {
        "model.embed_tokens.weight": (2 * 8, 0),
        "lm_head.weight": (0.5 / 4, 0.5 * 0.3),
        "model.norm.weight": (5, 0),
        "model.layers.0.self_attn.q_proj.weight": (2 / 4, 2 * 0.1),
        "model.layers.1.mlp.experts.down_proj": (3 / 4 / 2, 3 * 0.1),
        "model.layers.2.mlp.gate.weight": (7 / 4, 7 * 0.1),
    }
    for name, (rate, decay) in expected.items():
        # Adam's first step is as long as its rate.
        step = trainer.model.tensors()[name] - before[name] * (1 - 1e-3 * decay)
        assert step.abs().max().item() == pytest.approx(1e-3 * rate, rel=1e-3), name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora__rank": 4, **BY_ROLE}, "optimizer.embedding_lr_scale, .* LoRA trains only"),
        ({"model__pretrained": ".", **BY_ROLE}, "^init.embedding_std, .* from model.pretrained"),
        ({"job__task": "flow_matching", **SCALED}, "flow_matching cannot use scaling.base_width"),
        ({"job__task": "vision_language", "init__head_std": 0}, "cannot use init.head_std"),
        ({"scaling__base_width": 0}, "scaling.base_width.* at least 1"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused_before_launch(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        preflight(load_config(tiny_job(tmp_path, **settings)), 1)


@pytest.mark.parametrize(
    ("fields", "key", "reason"),
    [
        (TINY, "router_lr_scale", "it has no router"),
        (TIED, "head_weight_decay", "a tied head takes optimizer.embedding_weight_decay"),
        (TINY | {"model_type": "olmo"}, "vector_lr_scale", "it has no gains or biases"),
    ],
)
def test_a_key_of_a_role_that_the_model_lacks_is_refused(tmp_path, fields, key, reason):
    with pytest.raises(UserError, match=f"cannot take optimizer.{key}: {reason}"):
        first_weights(tmp_path, fields, **{f"optimizer__{key}": 0.5})


def test_a_plug_in_optimizer_takes_no_scaling(tmp_path):
    (plugin := tmp_path / "unscaled.py").write_text(
        "import torch\nfrom flame.api import OPTIMIZERS\n"
        "OPTIMIZERS.register('unscaled')(lambda groups, config: torch.optim.SGD(groups))\n"
    )
    error = run_tiny(tiny_job(tmp_path, job__plugins=plugin, optimizer__name="unscaled", **SCALED))
    assert "scaling.base_depth cannot take effect" in str(error)


@pytest.mark.slow
def test_a_run_keeps_the_keys_that_it_began_with(tmp_path):
    argv = tiny_job(tmp_path, TIED, init__output_scale=0, **SHORT | SCALED | BY_ROLE)

    def refusal(**settings):
        with pytest.raises(UserError) as error:
            preflight(load_config([*argv, *flags(**settings)]), 1)
        return str(error.value)

    status, log = run_logged([*argv, f"--job.dump_folder={tmp_path / 'whole'}"])
    assert status == 0
    assert "Scaling to 4x the base's width and 2x its depth: hidden matrices start at 0.5x" in log
    assert run_tiny([*argv, "--checkpoint.create_seed_checkpoint=true"]) == 0
    assert "began with scaling.base_depth 2" in refusal(scaling__base_depth=4)
    assert run_tiny([*argv, "--training.stop_at_step=2"]) == 0
    assert "began with scaling.base_width 16" in refusal(scaling__base_width="none")
    assert "began with init.head_std 0.01" in refusal(init__head_std=0.02)
    step = tmp_path / "run/checkpoint/step-2"
    branch = {"job__dump_folder": tmp_path / "branch", "checkpoint__initial_load_path": step}
    assert "began with init.head_std 0.01" in refusal(init__head_std=0.02, **branch)
    preflight(load_config([*argv, *flags(scaling__base_width=32, **branch)]), 1)
    assert run_tiny(argv) == 0
    assert curve(tmp_path / "run") == curve(tmp_path / "whole")
    assert load_file(tmp_path / "run/model.safetensors")["model.norm.weight"].abs().max() < 0.01

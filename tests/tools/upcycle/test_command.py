"""An upcycled model, as transformers loads it, against its parent."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from flame.cli.upcycle import main
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.errors import FlameError, UserError
from flame.tools.upcycle import writing
from tests.export import test_whole_model as whole
from tests.export.support import tensors_on_disk
from tests.models.shrink import tiny_fields
from tests.support.jobs import (
    MODELS,
    TINY,
    assert_same_curve,
    read_metrics,
    run_logged,
    run_tiny,
    tiny_job,
)
from tests.support.marks import exhaustive
from tests.support.quantized import QWEN, publish
from tests.support.reference import documents_of_steps, stock_loss

IDS = torch.arange(40)[None]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 16}
LLAMA_3 |= {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MULTIPLIERS = {"residual_multiplier": 0.5, "logits_scaling": 4.0, "embedding_multiplier": 3.0}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}


def fields_of(model):
    """A tiny model by its name in MODELS or its type, alone or with changes."""
    name, changes = (model, {}) if isinstance(model, str) else model
    return (MODELS.get(name) or tiny_fields(name)) | changes


def save_dense(folder, model="llama", dtype=torch.float32):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(json.dumps(fields_of(model))))
    dense = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in dense.parameters():  # Biases and norms would all be alike.
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    dense.save_pretrained(folder / "dense")
    load_tokenizer("bytes").save(folder / "dense")
    return dense


def upcycle(folder, *more, model="dense", output="moe"):
    places = [f"--model={folder / model}", f"--output={folder / output}"]
    assert main([*places, "--experts=4", "--active=2", *more]) == 0
    return folder / output


def assert_same_logits(folder, dense):
    mixture, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(mixture(IDS).logits, dense(IDS).logits, atol=1e-5, rtol=1e-5)
    return mixture


def training(folder, **settings):
    source = {"model__pretrained": folder / "moe", "model__config": None}
    return tiny_job(folder, **source | {"training__batch_size": 6} | settings)


MATCHES = [
    (("llama", {"rope_parameters": LLAMA_3, "head_dim": 16}), "mixtral"),
    ("mistral-window", "mixtral"),
    ("qwen2-mixed-windows", "qwen2_moe"),
    ("qwen3-tied", "qwen3_moe"),
    (("llama", {"attention_bias": True}), "granitemoe"),
    exhaustive(("granite", MULTIPLIERS), "granitemoe"),
    exhaustive(("ministral", MIXED), "qwen2_moe"),
    exhaustive("seed_oss", "qwen2_moe"),
    exhaustive("granite_swa", "granitemoe_swa"),
    exhaustive("olmo2", "flex_olmo"),
    exhaustive("ernie4_5", "ernie4_5_moe"),
    exhaustive("hunyuan_v1_dense", "hunyuan_v1_moe"),
    exhaustive("cohere2", "cohere2_moe"),
    exhaustive(("lfm2", {"layer_types": ["conv", "full_attention"] * 2}), "lfm2_moe"),
    exhaustive("qwen3_5_text", "qwen3_5_moe_text"),
]


@pytest.mark.parametrize(("model", "kind"), MATCHES)
def test_the_mixture_has_its_parents_logits(tmp_path, model, kind):
    dense = save_dense(tmp_path, model)
    mixture = assert_same_logits(upcycle(tmp_path), dense)
    assert mixture.config.model_type == kind
    assert mixture.config.tie_word_embeddings == dense.config.tie_word_embeddings
    stacks = [p for name, p in mixture.named_parameters() if name.endswith("experts.down_proj")]
    assert [len(stack) for stack in stacks] == [4] * dense.config.num_hidden_layers


@pytest.mark.exhaustive
@pytest.mark.parametrize(("model", "kind"), MATCHES[2:])
def test_each_type_trains_its_routers_and_is_balanced(tmp_path, model, kind):
    save_dense(tmp_path, model)
    before = tensors_on_disk(upcycle(tmp_path))
    status, log = run_logged(training(tmp_path, training__steps=3, optimizer__weight_decay=0))
    assert status == 0
    assert "The global router loss is applied with weight 0.01." in log or "bias moves" in log
    after = tensors_on_disk(tmp_path / "run")
    assert not [name for name in before if before[name].equal(after[name])]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("llama-biased-tied", r"differs in .*mlp.down_proj.bias"),
        (("qwen3-tied", MIXED | {"use_sliding_window": True}), "qwen3_moe, .* layer_types"),
        ("gpt2", "no separate gate"),
        ("mixtral", "a mixture of experts already"),
        exhaustive("smollm3", "logits that are off .* no_rope_layers"),
        exhaustive("ministral3", "logits that are off"),  # Only at far positions.
        exhaustive("gemma", "logits that are off"),
    ],
)
def test_a_model_with_no_match_is_refused_with_the_cause(tmp_path, model, cause):
    save_dense(tmp_path, model)
    with pytest.raises(UserError, match=cause):
        upcycle(tmp_path)
    assert not (tmp_path / "moe").exists()


def test_the_folder_is_as_mixtral_is_published_and_only_routers_follow_the_seed(tmp_path):
    dense = save_dense(tmp_path, dtype=torch.bfloat16)
    (tmp_path / "dense/chat_template.jinja").write_text(TEMPLATE)
    GenerationConfig(eos_token_id=[256, 7], top_k=3, do_sample=True).save_pretrained(
        tmp_path / "dense"
    )
    first, again = (tensors_on_disk(upcycle(tmp_path, output=name)) for name in ("moe", "again"))
    other = tensors_on_disk(upcycle(tmp_path, "--seed=1", output="other"))
    assert all(first[name].equal(again[name]) for name in first)
    routers = {f"model.layers.{n}.block_sparse_moe.gate.weight" for n in range(4)}
    assert {name for name in first if not first[name].equal(other[name])} == routers
    assert {tensor.dtype for tensor in first.values()} == {torch.bfloat16}
    expert = first["model.layers.2.block_sparse_moe.experts.3.w3.weight"]
    assert expert.equal(dense.model.layers[2].mlp.up_proj.weight)
    config = json.loads((tmp_path / "moe/config.json").read_text())
    assert (config["architectures"], config["dtype"]) == (["MixtralForCausalLM"], "bfloat16")
    assert config["rope_theta"] == 1e4, "transformers 4 would take Mixtral's own"
    assert AutoTokenizer.from_pretrained(tmp_path / "moe").chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(tmp_path / "moe").eos_token_id == [256, 7]


def test_a_quantized_parent_gives_a_plain_mixture(tmp_path):
    meant = publish(tmp_path / "dense", QWEN)
    found = tensors_on_disk(upcycle(tmp_path))
    expected = meant["model.layers.1.mlp.down_proj.weight"].bfloat16()
    assert found["model.layers.1.mlp.experts.2.down_proj.weight"].equal(expected)
    assert "quant" not in (tmp_path / "moe/config.json").read_text()


def with_a_draft_head(folder):
    whole.publish(folder, TINY, {"mtp.fc.weight": (16, 32)}, AutoModelForCausalLM)


@pytest.mark.parametrize(
    ("save", "name"), [(with_a_draft_head, "mtp.fc"), exhaustive(whole.publish_qwen, "visual")]
)
def test_what_is_outside_the_language_model_is_dropped_only_on_request(tmp_path, save, name):
    save(tmp_path / "dense")
    with pytest.raises(UserError, match=f"outside its language .*{name}.* --language_model_only"):
        upcycle(tmp_path)
    assert not (tmp_path / "moe").exists()
    parent = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert_same_logits(upcycle(tmp_path, "--language_model_only"), parent)
    assert not json.loads((tmp_path / "moe/config.json").read_text()).get("mtp_num_hidden_layers")


def test_bad_numbers_a_full_disk_and_the_users_files_stop_it(tmp_path, monkeypatch):
    save_dense(tmp_path)
    for flag, message in (("--active=5", "only 4"), ("--active=1", "never train the router")):
        with pytest.raises(UserError, match=message):
            upcycle(tmp_path, flag)
    with pytest.raises(SystemExit, match="2"):
        upcycle(tmp_path, "--experts=0")
    for output in ("dense", "dense/config.json"):
        with pytest.raises(UserError, match="already holds files"):
            upcycle(tmp_path, output=output)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    with pytest.raises(UserError, match="Make room"):
        upcycle(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


def test_a_kill_leaves_no_model_and_the_same_command_then_works(tmp_path, monkeypatch):
    dense = save_dense(tmp_path)

    def die(*_):
        shutil.copytree(tmp_path / "moe", tmp_path / "killed")
        raise OSError("The disk is gone")

    with monkeypatch.context() as patch, pytest.raises(FlameError, match="disk is gone"):
        patch.setattr(writing, "write_shards", die)
        upcycle(tmp_path)
    assert not (tmp_path / "moe").exists() and not list((tmp_path / "killed").glob("[!.]*"))
    assert_same_logits(upcycle(tmp_path, output="killed"), dense)


@pytest.mark.slow
def test_a_finished_run_goes_on_as_a_balanced_mixture_on_any_layout(tmp_path):
    small = TINY | {"num_hidden_layers": 2}
    assert run_tiny(tiny_job(tmp_path, small, job__dump_folder=tmp_path / "dense")) == 0
    dense = AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert_same_logits(upcycle(tmp_path, "--experts=8"), dense)
    argv = training(tmp_path, training__steps=20, optimizer__lr=3e-3)
    split = [*argv, "--parallelism.expert_parallel_degree=2"]
    assert run_tiny([*argv, "--training.stop_at_step=2"]) == 0 and run_tiny(split, 2) == 0
    lines = read_metrics(tmp_path / "run")
    first_loss = stock_loss(dense, next(documents_of_steps(argv, 1))).item()
    assert lines[0]["loss"] == pytest.approx(first_loss, abs=1e-5)
    assert lines[-1]["loss"] < first_loss - 1
    assert run_tiny([*argv, "--moe.balance=none", f"--job.dump_folder={tmp_path / 'free'}"]) == 0
    balanced, free = (
        sum(line["expert_load"] for line in run[-10:])
        for run in (lines, read_metrics(tmp_path / "free"))
    )
    assert balanced < 0.7 * free
    for layer in AutoModelForCausalLM.from_pretrained(tmp_path / "run").model.layers:
        experts = layer.mlp.experts.down_proj.flatten(1)
        assert torch.pdist(experts).min() > 0.05 * experts[0].norm()


@pytest.mark.exhaustive
def test_a_resume_under_expert_parallelism_keeps_the_curve(tmp_path):
    save_dense(tmp_path, "qwen2-mixed-windows")
    upcycle(tmp_path)
    argv = training(tmp_path, training__steps=4)
    assert run_tiny([*argv, f"--job.dump_folder={tmp_path / 'whole'}"]) == 0
    first = ["--parallelism.expert_parallel_degree=2", "--training.stop_at_step=2"]
    assert run_tiny([*argv, *first], 2) == 0
    assert run_tiny([*argv, "--parallelism.tensor_parallel_degree=2"], 2) == 0
    assert_same_curve(tmp_path / "run", tmp_path / "whole")

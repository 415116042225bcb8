"""Published weights, against the model that saved them."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from flame.errors import UserError
from flame.models.build import build_on_meta
from flame.models.weights.pretrained import open_pretrained
from tests.checkpoint.support import assert_same
from tests.export.support import FIELDS, FLA_FIELDS, stock_model, with_fla_names
from tests.models.architectures import MIXTURES


def weights_for(folder, kind="llama", **changes):
    model = build_on_meta(AutoConfig.for_model(**FIELDS[kind] | changes))
    return dict(open_pretrained(str(folder), model))


def forbid_whole_loads(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", None)


@pytest.mark.parametrize("kind", FIELDS)
def test_every_tensor_is_found(tmp_path, monkeypatch, kind):
    model = stock_model(kind).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    forbid_whole_loads(monkeypatch)
    assert_same(weights_for(tmp_path, kind), dict(model.state_dict()))


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_fused_in_the_order_of_their_numbers(tmp_path, monkeypatch, name):
    many = {key: 12 for key in MIXTURES[name] if key.endswith("_experts")}
    config = AutoConfig.for_model(**MIXTURES[name] | many)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    forbid_whole_loads(monkeypatch)
    assert_same(
        dict(open_pretrained(str(tmp_path), build_on_meta(config))), dict(model.state_dict())
    )


def test_flas_names_and_a_base_models_names_are_read_directly(tmp_path, monkeypatch):
    forbid_whole_loads(monkeypatch)
    (tmp_path / "config.json").write_text(json.dumps(FLA_FIELDS))
    save_file(with_fla_names(stock_model()), tmp_path / "model.safetensors")
    assert_same(weights_for(tmp_path), dict(stock_model().state_dict()))
    stock_model("gpt2").transformer.save_pretrained(tmp_path)
    assert_same(weights_for(tmp_path, "gpt2"), dict(stock_model("gpt2").state_dict()))


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_bin_files_are_read_directly(tmp_path, monkeypatch, zipped):
    forbid_whole_loads(monkeypatch)
    model = stock_model()
    model.config.save_pretrained(tmp_path)
    torch.save(
        model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
    )
    assert_same(weights_for(tmp_path), dict(model.state_dict()))


def test_changes_that_the_weights_allow(tmp_path):
    model = stock_model("tied")
    model.save_pretrained(tmp_path)
    weights = weights_for(tmp_path, vocab_size=300, num_hidden_layers=1)
    assert_same(weights["lm_head.weight"], model.model.embed_tokens.weight.detach())


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_stored_head_is_not_dropped_for_a_config_that_says_tied(tmp_path, caplog, kind):
    saved = stock_model(kind)
    saved.save_pretrained(tmp_path)
    stock_model(kind, tie_word_embeddings=True).config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"stores lm_head.weight .* tie_word_embeddings is true"):
        weights_for(tmp_path, kind, tie_word_embeddings=True)
    assert weights_for(tmp_path, kind)["lm_head.weight"].equal(saved.lm_head.weight)


def test_both_ends_of_a_tie_may_be_stored(tmp_path):
    stock_model("tied").config.save_pretrained(tmp_path)
    state = {name: tensor.clone() for name, tensor in stock_model("tied").state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    weights = open_pretrained(str(tmp_path), build_on_meta(stock_model("tied").config))
    assert weights["lm_head.weight"].equal(state["lm_head.weight"]) and not weights.unused


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of"),
        ({"intermediate_size": 8}, "another size"),
        ({"vocab_size": 200}, "another size"),
    ],
)
def test_changes_that_they_do_not_allow(tmp_path, kind, changes, message):
    stock_model(kind).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        weights_for(tmp_path, kind, **changes)


@pytest.mark.parametrize(
    ("kind", "fields"), [("llama", {}), ("llama", FLA_FIELDS), ("mixtral", {})]
)
def test_a_tensor_that_the_files_lack_is_never_made_up(tmp_path, kind, fields):
    model = stock_model(kind)
    state = {name: t for name, t in model.state_dict().items() if name != "lm_head.weight"}
    model.save_pretrained(tmp_path, state_dict=state)
    if fields:
        (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match=r"lacks 1 of the model's tensors: lm_head\.weight"):
        weights_for(tmp_path, kind)


def test_broken_folders_get_a_message(tmp_path):
    stock_model().save_pretrained(tmp_path, max_shard_size="20KB")
    shard = min(tmp_path.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(UserError, match="Could not read the weights"):
        weights_for(tmp_path)
    shard.unlink()
    with pytest.raises(UserError, match="which its index lists"):
        weights_for(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match="Could not read the weights"):
        weights_for(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_published_models_are_read_directly(monkeypatch, name):
    original = AutoModelForCausalLM.from_pretrained(name)
    forbid_whole_loads(monkeypatch)
    weights = open_pretrained(name, build_on_meta(copy.deepcopy(original.config)))
    assert_same(dict(weights), dict(original.state_dict()))
    assert not weights.unused

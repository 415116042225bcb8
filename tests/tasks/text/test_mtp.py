"""Whole runs with [mtp]: metrics, resumes, branches, base models and exports."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, modeling_layers

from flame.config.loading import load_config
from flame.engine.build import build_task
from flame.engine.preflight import preflight
from flame.errors import UserError
from flame.models.weights.mtp_names import declare_layers, template_index
from flame.tools.plan.job import PlacedJob
from flame.tools.plan.planner import shape_of
from flame.tools.validate import job_to_score
from tests.export.test_whole_model import config_of, publish, tuning
from tests.models.shrink import tiny_fields
from tests.support.chat import turns, write_records
from tests.support.jobs import (
    assert_same_curve,
    exported_weights,
    flags,
    make_trainer,
    read_metrics,
    run_logged,
    run_tiny,
    tiny_job,
    trace_job,
)
from tests.support.marks import exhaustive, in_ci
from tests.support.mtp import TYPES, logits_by_depth, reference_losses, with_extra_layers
from tests.support.ranks import run_ranks
from tests.support.reference import assert_gradients_match

ONE, TWO = {"mtp__layers": 1}, {"mtp__layers": 2}
SHORT = {"training__steps": 2, "training__global_batch_size": 4, "training__batch_size": 2}
EXACT = {"checkpoint__export_dtype": "float32"}
ZERO_BUBBLE = {
    "parallelism__pipeline_parallel_degree": 2,
    "parallelism__pipeline_parallel_schedule": "InterleavedZeroBubble",
}
SLIDING = "sliding_attention"
DECLARING = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5_text", "mellum")
needs_mtp_model = pytest.mark.skipif(
    not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"),
    reason="this transformers has an earlier MtpModel, or none",
)


def loaded(run):
    model = AutoModelForCausalLM.from_pretrained(run)
    if "deepseek" in (kind := model.config.model_type) or "glm" in kind:
        # transformers looks for them at the layer numbers of the published sizes.
        depth = model.config.num_hidden_layers
        model._keys_to_ignore_on_load_unexpected = {rf"layers\.({depth}|{depth + 1})\."}
    return model


def branching(folder, layers):
    return flags(
        job__dump_folder=folder / str(layers),
        checkpoint__initial_load_path=folder / "run/checkpoint/step-2",
        checkpoint__initial_load_model_weights_only=False,
        training__steps=3,
        mtp__layers=layers,
    )


@needs_mtp_model
@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci([*DECLARING, "ernie4_5_moe"], "deepseek_v3"))
def test_transformers_drafts_with_the_export_and_training_goes_on_from_it(tmp_path, name):
    layers = 2 if name in DECLARING[:3] else 1
    argv = tiny_job(tmp_path, TYPES[name], mtp__layers=layers, **SHORT | EXACT)
    assert run_tiny(argv) == 0
    model, ids = loaded(run := tmp_path / "run"), torch.randint(256, (2, 20))
    assert config_of(run)["num_nextn_predict_layers"] == layers

    # A run from the export begins with the trained layers, so its trace shows their values.
    more = flags(model__pretrained=run, model__config=run, job__dump_folder=tmp_path / "next")
    weights = trace_job([*argv, *more, "--training.steps=1"]).weights
    ours = logits_by_depth(with_extra_layers(TYPES[name], weights, layers), ids)
    drafter = modeling_layers.MtpModel.from_pretrained(model)
    hidden = model(ids, output_hidden_states=True).hidden_states[-1]
    for depth in range(1, layers + 1):
        places = torch.arange(depth, 20).expand(2, -1)
        hidden = drafter.forward_layer(depth - 1, hidden[:, :-1], places, None, ids[:, depth:])
        torch.testing.assert_close(ours[depth], drafter.shared_head(hidden), atol=1e-5, rtol=0)
    greedy = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False}
    drafted = model.generate(ids[:1], use_mtp=True, **greedy)
    assert torch.equal(drafted, model.generate(ids[:1], **greedy))


def qwen3_next(**dense_blocks):
    kinds = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    return AutoConfig.for_model(**TYPES["qwen3_next"] | kinds | dense_blocks)


@needs_mtp_model
@pytest.mark.parametrize("dense", [[], [3], [0, 1]], ids=str)
def test_among_dense_blocks_the_layer_is_of_the_kind_that_transformers_builds(dense):
    model = AutoModelForCausalLM.from_config(config := qwen3_next(mlp_only_layers=dense))
    ours = model.model.layers[template_index(config, 4)]
    declare_layers(model.config, config, 1)
    theirs = modeling_layers.MtpModel(model, 1).layers[0].mtp_block
    assert ours.state_dict().keys() == theirs.state_dict().keys()


@pytest.mark.parametrize("dense", [{"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}], ids=str)
def test_a_model_with_no_block_of_that_kind_is_refused(dense):
    with pytest.raises(UserError, match=f"needs a block of the kind.*{next(iter(dense))}"):
        template_index(qwen3_next(**dense), 4)


@pytest.mark.slow
def test_published_layers_are_trained_and_misfits_refused(tmp_path):
    argv = tiny_job(tmp_path, TYPES["glm4_moe"], **TWO | SHORT | EXACT)
    assert run_tiny(argv) == 0
    published = exported_weights(base := tmp_path / "run")
    argv = [*argv, *flags(model__pretrained=base, model__config=base, **ONE)]
    status, log = run_logged([*argv, f"--job.dump_folder={tmp_path / 'next'}"])
    assert status == 0 and "the others are dropped" in log and "not trained" not in log
    tuned = exported_weights(tmp_path / "next")
    assert tuned.keys() == {name for name in published if "layers.3." not in name}
    for name in ("eh_proj.weight", "mlp.experts.1.up_proj.weight", "shared_head.norm.weight"):
        change = tuned[f"model.layers.2.{name}"] - published[f"model.layers.2.{name}"]
        assert 0 < change.abs().max() < 3e-3
    assert torch.equal(tuned["model.layers.2.shared_head.head.weight"], tuned["lm_head.weight"])
    assert torch.equal(*(tuned[f"model.{at}embed_tokens.weight"] for at in ("", "layers.2.")))
    counts = {n: v for n, v in config_of(tmp_path / "next").items() if re.search("mtp|nextn", n)}
    assert counts == {"num_mtp_layers": 1, "num_nextn_predict_layers": 1}

    error = run_tiny([*argv, f"--job.dump_folder={tmp_path / 'idle'}", "--mtp.weight=0"])
    assert isinstance(error, UserError) and "would only decay" in str(error)
    tensors = load_file(base / "model.safetensors")
    del tensors["model.layers.2.hnorm.weight"]
    save_file(tensors, base / "model.safetensors")
    error = run_tiny([*argv, f"--job.dump_folder={tmp_path / 'broken'}"])
    assert isinstance(error, UserError) and "join.hnorm.weight" in str(error)


@pytest.mark.exhaustive
def test_a_model_with_a_tower_gains_a_layer_and_goes_on_from_it(tmp_path):
    published = publish(tmp_path / "base", tiny_fields("qwen3_5_moe"))
    assert run_tiny(tuning(tmp_path, tmp_path / "base", **ONE | EXACT)) == 0
    tuned = exported_weights(run := tmp_path / "run")
    assert {name.partition(".")[0] for name in tuned.keys() ^ published.keys()} == {"mtp"}
    assert config_of(run)["text_config"]["mtp_num_hidden_layers"] == 1
    weights = trace_job(tuning(tmp_path / "next", run, **ONE)).weights
    assert torch.equal(weights["mtp_layers.0.join.eh_proj.weight"], tuned["mtp.fc.weight"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gpt2", "opt", "bloom", "mamba2", "deepseek_v32"])
def test_other_makes_of_block_train(tmp_path, name):
    assert run_tiny(tiny_job(tmp_path, tiny_fields(name), **ONE | SHORT)) == 0
    first = read_metrics(tmp_path / "run")[0]
    assert first["mtp_loss"] == pytest.approx(first["loss"], rel=0.2)


@pytest.mark.slow
def test_blocks_that_get_more_than_the_hidden_state_are_refused_before_any_step(tmp_path):
    argv = tiny_job(tmp_path, tiny_fields("gemma4_text"), **ONE | SHORT)
    with pytest.raises(AssertionError, match=r"UserError: .*more than the hidden state passes"):
        run_ranks(1, make_trainer, argv, init_group=False)


@pytest.mark.slow
@pytest.mark.parametrize("saves", [True, exhaustive(False)])
def test_layers_that_never_had_a_weight_are_not_exported(tmp_path, saves):
    settings = {"mtp__weight": 0, "checkpoint__enable_checkpoint": saves}
    assert run_tiny(tiny_job(tmp_path, TYPES["glm4_moe"], **ONE | SHORT | settings)) == 0
    assert not any("layers.2." in name for name in exported_weights(tmp_path / "run"))
    assert AutoConfig.from_pretrained(tmp_path / "run").num_mtp_layers == 0


@pytest.mark.exhaustive
def test_without_a_weight_a_branch_exports_just_the_layers_that_its_parent_trained(tmp_path):
    argv = tiny_job(tmp_path, TYPES["glm4_moe"], **ONE | SHORT)
    assert run_tiny(argv) == 0
    assert run_tiny([*argv, *branching(tmp_path, 2), "--mtp.weight=0"]) == 0
    assert exported_weights(tmp_path / "2").keys() == exported_weights(tmp_path / "run").keys()
    assert AutoConfig.from_pretrained(tmp_path / "2").num_mtp_layers == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", ["tensor", "pipeline"])
def test_in_float8_the_layers_gradients_stay_near_those_of_the_papers_loss(tmp_path, axis):
    float8 = {"model__converters": "float8", "float8__emulate": True}
    settings = float8 | {
        "float8__recipe_name": "rowwise",
        f"parallelism__{axis}_parallel_degree": 2,
    }
    argv = [*tiny_job(tmp_path, **ONE | SHORT | settings), "--training.steps=1"]
    found = trace_job(argv, 2)
    model = with_extra_layers(TYPES["llama"], found.weights, 1)
    loss, extra = reference_losses(model, argv)
    (loss + 0.3 * extra).backward()
    for name, weight in model.mtp_layers.named_parameters("mtp_layers"):
        error = (found.gradients[name] - weight.grad).norm() / weight.grad.norm()
        assert 1e-3 < error < 0.2, name


def test_the_term_is_logged_and_a_llama_is_exported_without_the_layers(tmp_path):
    argv = tiny_job(tmp_path, **TWO | SHORT, validation__dataset=tmp_path / "held.jsonl")
    (tmp_path / "held.jsonl").write_text('{"text": "another fox"}\n' * 20)
    weights = trace_job([*argv, "--training.steps=1"]).weights
    status, log = run_logged(argv)
    assert status == 0 and "the export leaves them out" in log
    first, *_ = lines = read_metrics(run := tmp_path / "run")
    expected = reference_losses(with_extra_layers(TYPES["llama"], weights, 2), argv)
    assert [first["loss"], first["mtp_loss"]] == pytest.approx([each.item() for each in expected])
    assert lines[-1]["val_loss"] < math.log(257) + 0.5
    assert exported_weights(run).keys() == {name for name in weights if "mtp" not in name}
    assert not re.search("mtp|nextn", (run / "config.json").read_text())


@pytest.mark.parametrize("varlen", [True, exhaustive(False)])
def test_only_the_assistants_tokens_are_targets(tmp_path, varlen):
    chats = [{"messages": turns(f"q{n}", "a" * (n % 4), "so?", f"b{n}")} for n in range(1, 40)]
    write_records(tmp_path / "chats.jsonl", chats)
    settings = {"training__dataset": tmp_path / "chats.jsonl", "training__varlen": varlen}
    settings |= {"training__chat_template": "chatml", "training__seq_len": 150}
    fields = TYPES["llama"] | {"vocab_size": 300, "max_position_embeddings": 150}
    argv = tiny_job(tmp_path, fields, **TWO | SHORT | settings)
    found = trace_job([*argv, "--training.steps=1"])
    model = with_extra_layers(fields, found.weights, 2)
    loss, extra = reference_losses(model, argv)
    (loss + 0.3 * extra).backward()
    assert_gradients_match(found.gradients, {n: p.grad for n, p in model.named_parameters()})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "first", "then"),
    [
        ("llama", "pipeline", "tensor"),
        exhaustive("deepseek_v3", "expert", "pipeline"),
        exhaustive("qwen3_moe", "context", "expert"),
    ],
)
def test_a_run_resumes_on_another_layout(tmp_path, name, first, then):
    settings = ONE | SHORT | EXACT | {"training__steps": 4, "optimizer__name": "Muon"}
    argv = tiny_job(tmp_path, TYPES[name], **settings, moe__z_loss=0.01 * (name != "llama"))
    whole = tmp_path / "whole"
    assert run_tiny([*argv, f"--job.dump_folder={whole}"]) == 0
    stop = "--training.stop_at_step=2"
    assert run_tiny([*argv, f"--parallelism.{first}_parallel_degree=2", stop], 2) == 0
    error = run_tiny([*argv, "--mtp.layers=0"])
    assert isinstance(error, UserError) and "mtp.layers 1" in str(error)
    assert run_tiny([*argv, f"--parallelism.{then}_parallel_degree=2"], 2) == 0
    assert_same_curve(run := tmp_path / "run", whole)
    found, expected = ([line["mtp_loss"] for line in read_metrics(each)] for each in (run, whole))
    assert found == pytest.approx(expected, abs=1e-4)
    if name == "deepseek_v3":
        bias = "model.layers.3.mlp.gate.e_score_correction_bias"
        assert torch.equal(moved := exported_weights(run)[bias], exported_weights(whole)[bias])
        assert moved.any()


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["llama", "qwen3_moe"], "llama"))
def test_a_branch_may_add_layers_or_drop_them(tmp_path, name):
    argv = tiny_job(tmp_path, TYPES[name], **ONE | SHORT)
    assert run_tiny(argv) == 0
    for layers in (0, 2):
        status, log = run_logged([*argv, *branching(tmp_path, layers)])
        assert status == 0 and ("drops the others" in log) == (layers == 0)
    without, more = (read_metrics(tmp_path / layers)[-1] for layers in "02")
    assert without["loss"] == pytest.approx(more["loss"]) and "mtp_loss" not in without
    assert more["mtp_loss"] < math.log(257) + 0.5
    alone = flags(job__dump_folder=tmp_path / "w", checkpoint__initial_load_model_weights_only=True)
    status, log = run_logged([*argv, *branching(tmp_path, 0), *alone])
    assert status == 0 and "drops the others" in log


@pytest.mark.slow
def test_a_teacher_and_the_extra_layers_add_their_gradients(tmp_path):
    assert run_tiny(tiny_job(tmp_path / "teacher", training__seed=5, **SHORT)) == 0
    teacher = {"distill__teacher": tmp_path / "teacher/run"}

    def gradients(**settings):
        return trace_job(tiny_job(tmp_path, **SHORT | {"training__steps": 1}, **settings)).gradients

    plain, taught, ahead = gradients(), gradients(**teacher), gradients(**ONE)
    expected = ahead | {name: taught[name] + ahead[name] - plain[name] for name in plain}
    assert_gradients_match(gradients(**teacher | ONE), expected)


def test_under_scaling_the_layers_start_and_learn_as_the_models_own(tmp_path):
    argv = tiny_job(tmp_path, "qwen3-tied", **ONE, scaling__base_width=16, scaling__base_depth=2)
    model = build_task(load_config(argv)).model
    roles = model.parameter_roles()
    names = [name for name in roles.scales if name.startswith("mtp_layers.")]
    values = dict(model.initial_weights(names, torch.device("cpu")))
    found = {
        name.removeprefix("mtp_layers.0."): (roles.scales[name].rate, value.square().mean().sqrt())
        for name, value in values.items()
    }
    # Four times the width, and twice the depth.
    expected = {
        "join.hnorm.weight": (1, 1),
        "join.eh_proj.weight": (1 / 4, 0.08 / 8**0.5),
        "block.mlp.up_proj.weight": (1 / 4, 0.08 / 2),
        "block.mlp.down_proj.weight": (1 / 8, 0.08 / 4),
        "norm.weight": (1 / 4, 1 / 4),
    }
    for name, (rate, size) in expected.items():
        assert (found[name][0], found[name][1].item()) == pytest.approx((rate, size), rel=0.05)
    assert {n for n in names if values[n].ndim == 2} == set(names) & set(roles.hidden_matrices)


def test_a_recipes_layers_are_not_added_to_a_model_that_is_only_scored(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TYPES["llama"]))
    (recipe := tmp_path / "job.toml").write_text("[mtp]\nlayers = 1\nweight = 0.1")
    with job_to_score(str(tmp_path), None, [f"--job.config_file={recipe}"], False) as argv:
        assert load_config(argv).mtp.layers == 0


def test_the_plan_and_the_flops_count_the_layers(tmp_path):
    plain, extended = (load_config(tiny_job(tmp_path, mtp__layers=n)) for n in (0, 2))
    model = build_task(extended).model
    count = sum(weight.numel() for weight in model.reference().root.parameters())
    assert model.parameter_count() == shape_of(extended, 1)[0].parameters == count
    rows = {"input_ids": torch.zeros(1, 48)}
    block = 64 * (64 + 32 + 32 + 64 + 3 * 96)
    each = 48 * 6 * (block + 2 * 64 * 64 + 257 * 64) + 12 * 64 * (48 * 49 // 2)
    assert model.flops(rows) - build_task(plain).model.flops(rows) == pytest.approx(2 * each)


@pytest.mark.parametrize(
    ("name", "deeper"),
    [
        ("deepseek_v3", {}),
        exhaustive("mellum", {"layer_types": [SLIDING, "full_attention", SLIDING, SLIDING]}),
    ],
)
def test_where_blocks_differ_a_layer_counts_as_one_more_of_its_own_kind(tmp_path, name, deeper):
    fields, rows = TYPES[name], {"input_ids": torch.zeros(1, 48)}
    deeper = fields | deeper | {"num_hidden_layers": fields["num_hidden_layers"] + 2}
    plain, extended = (
        load_config(tiny_job(tmp_path / str(n), each, mtp__layers=n))
        for n, each in ((0, deeper), (2, fields))
    )
    shape, width = shape_of(extended, 1)[0], fields["hidden_size"]
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**deeper))
    assert shape.parameters == stock.num_parameters() + 2 * (2 * width**2 + 3 * width)
    (rank,) = PlacedJob.of(extended, shape, 1).ranks
    assert rank.parameters == pytest.approx(shape.parameters, rel=0.005)
    ends = 2 * 48 * 6 * (2 * width**2 + stock.lm_head.weight.numel())
    expected = pytest.approx(build_task(plain).model.flops(rows) + ends, rel=1e-4)
    assert build_task(extended).model.flops(rows) == expected
    assert 48 * shape.flops_per_token(48) == expected


@pytest.mark.parametrize(
    ("settings", "recipe", "message"),
    [
        (ONE | {"lora__rank": 4}, "", "mtp.layers trains whole layers"),
        (ONE | ZERO_BUBBLE, "", "mtp.layers cannot be used with the InterleavedZeroBubble"),
        ({"mtp__weight": 0.1}, "", "without mtp.layers"),
        (ONE | {"job__task": "vision_language"}, "", "cannot use mtp.layers"),
        ({"training__steps": None}, "mtp.layers = 1", "mtp.layers cannot change during a run"),
    ],
)
def test_refusals_before_launch(tmp_path, settings, recipe, message):
    (tmp_path / "job.toml").write_text(recipe and f'[[stages]]\nname = "a"\nsteps = 2\n{recipe}')
    argv = tiny_job(tmp_path, job__config_file=tmp_path / "job.toml", **settings)
    with pytest.raises(UserError, match=message):
        preflight(load_config(argv), 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        (TYPES["mixtral"], {"moe__balance": "microbatch"}, "routers of mtp.layers"),
        (TYPES["deepseek_v3"] | {"first_k_dense_replace": 3}, {}, "first_k_dense_replace"),
        (
            {
                "model_type": "openai-gpt",
                "vocab_size": 257,
                "n_embd": 32,
                "n_layer": 2,
                "n_head": 2,
            },
            {},
            "mtp.layers cannot add to this openai-gpt model",
        ),
    ],
)
def test_refusals_of_models(tmp_path, fields, settings, message):
    error = run_tiny(tiny_job(tmp_path, fields, **ONE | settings))
    assert isinstance(error, UserError) and message in str(error)

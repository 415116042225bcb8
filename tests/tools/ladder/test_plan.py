"""The sizes, lengths and schedules that a ladder chooses, and the jobs that it refuses."""

import json
import re
from itertools import pairwise

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flame.cli import ladder
from flame.config.loading import load_config
from flame.config.settings import merge_tables
from flame.errors import UserError
from flame.models.libraries import without_idle_fla
from flame.optim.schedule import lr_factor
from flame.tools.ladder.job import Target
from flame.tools.ladder.plan import plan_ladder
from flame.tools.ladder.shrinking import small_models
from tests.support.jobs import TINY, flags, read_metrics, run_tiny, tiny_job

TYPES = "gpt2 gemma3_text qwen3_moe deepseek_v3 mamba2".split()  # noqa: SIM905
MORE_TYPES = """llama qwen2 qwen3 mistral mixtral gpt_neox gptj opt falcon phi phi3 gemma2
    olmo2 olmo3 olmoe gpt_oss glm4_moe granite granitemoehybrid smollm3 jamba bamba mamba
    nemotron_h lfm2 llama4_text starcoder2 cohere2 qwen2_moe nanochat qwen3_next""".split()  # noqa: SIM905


def job(folder, model=TINY, **settings):
    held_out = {"validation__dataset": "mock", "training__steps": 2000}
    return tiny_job(folder, model, **held_out | settings)


def stock_class(model_type):
    """transformers' own class, even where fla has registered another under that name."""
    with without_idle_fla():
        return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])


def shrunk(model_type, width, **fields):
    fields = stock_class(model_type).config_class(**fields).to_dict()
    (model,) = (each for each in small_models(fields) if each.width == width)
    return merge_tables(fields, model.overrides)


def test_a_model_narrows_by_whole_heads_and_keeps_its_proportions():
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8}
    names = ["num_attention_heads", "head_dim", "num_hidden_layers", *sizes]
    assert [shrunk("llama", 1024, **sizes)[name] for name in names] == [8, 128, 8, 3584, 2]
    assert [shrunk("llama", 128, **sizes)[name] for name in names] == [2, 64, 2, 448, 1]


def test_experts_and_low_ranks_narrow_and_every_kind_of_layer_stays():
    small = shrunk("deepseek_v3", 896)
    names = ["moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "n_routed_experts"]
    assert [small[name] for name in names] == [256, 192, 64, 256]
    assert small["first_k_dense_replace"] == 1 and small["num_hidden_layers"] == 1 + 8
    kinds = shrunk("gemma3_text", 576)["layer_types"]
    assert kinds.count("full_attention") == 1 and kinds.count("sliding_attention") == 5


@pytest.mark.parametrize(
    "model_type", [*TYPES, *(pytest.param(t, marks=pytest.mark.exhaustive) for t in MORE_TYPES)]
)
def test_transformers_runs_the_small_copies_of_its_models(model_type):
    fields = stock_class(model_type).config_class().to_dict()
    fields |= {"vocab_size": 64, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    models = [model for model in small_models(fields) if model.width >= 64][:2]
    assert len(models) == 2
    for model in models:
        kind = stock_class(model_type)
        built = kind(kind.config_class.from_dict(merge_tables(fields, model.overrides)))
        assert built.get_input_embeddings().embedding_dim == model.width
        with torch.no_grad():
            assert built(torch.arange(4)[None], use_cache=False).logits.isfinite().all()


def test_a_ladder_for_a_large_job_spends_its_budget_on_the_ranks_at_hand(tmp_path):
    argv = ["--job.config_file=configs/llama_70B_3d.toml", "--model.tokenizer_path=bytes"]
    argv += flags(training__dataset="mock", validation__dataset="mock", job__dump_folder=tmp_path)
    target = Target.of(load_config(argv), 512)
    assert target.cost.parameters == 80 * (2 * 8192 * 9216 + 3 * 8192 * 28672) + 128256 * 8192
    plan = plan_ladder(target, 1e21, 8)
    first, sizes = plan.rungs[0], [rung.size.parameters for rung in plan.rungs]
    spent = sum(plan.flops(rung, rung.steps) for rung in plan.rungs)
    assert spent + plan.flops(first, 4 * first.middle[1]) == pytest.approx(1e21, rel=0.03)
    assert len(sizes) == 5 and all(1.3 < b / a < 3 for a, b in pairwise(sizes))
    assert plan.rows % 8 == 0 and plan.rows < target.rows and first.cooldowns[0][1] > 1000
    assert (plan.scaling.base_width, plan.scaling.base_depth) == (
        first.size.model.width,
        first.size.model.depth,
    )
    assert plan.carried(0.01, first.middle[1] * 25, plan.rows * 4) == pytest.approx(
        0.01 * 4**0.5 * 100**-0.3, rel=0.01
    )


@pytest.mark.parametrize(
    "schedule",
    [{"decay_ratio": 0.2}, {"decay_steps": 1300}, {"decay_ratio": 0.93}, {}, {"lr_min": 1}],
)
def test_a_cooldown_takes_the_share_of_its_run_that_the_jobs_does(tmp_path, schedule):
    settings = {f"lr_scheduler__{key}": value for key, value in schedule.items()}
    config = load_config(job(tmp_path, **settings, lr_scheduler__warmup_steps=100))
    rates = [lr_factor(config.lr_scheduler, step, 2000) for step in range(1, 2001)]
    plateau = (2000 - rates[::-1].index(1)) / 2000
    for rung in plan_ladder(Target.of(config, 1), 1e12, 1).rungs:
        for start, end in rung.cooldowns:
            assert 0 < rung.warmup <= start < end and start % rung.cooldowns[0][0] == 0
            assert start / end == pytest.approx(plateau, abs=0.02 if 0.1 < plateau < 1 else 0.16)


@pytest.mark.slow
def test_a_mixture_counts_its_active_experts_and_its_rungs_train(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    argv = job(tmp_path, TINY | experts | {"model_type": "qwen3_moe"}, mtp__layers=1)
    plan = plan_ladder(Target.of(load_config(argv), 1), 3e10, 1)
    size = plan.rungs[-1].size
    width, columns = size.model.width, size.model.overrides["moe_intermediate_size"]
    assert columns == width // 2
    assert size.parameters == size.model.depth * width * (3 * width + 6 * columns + 4) + 257 * width
    rung = flags(model__overrides=json.dumps(size.model.overrides), training__steps=1)
    assert run_tiny([*argv, *rung, "--scaling.base_width=16", "--validation.tokens=48"]) == 0
    assert read_metrics(tmp_path / "run")[0]["flops"] == pytest.approx(size.flops * 576, rel=1e-4)


def test_a_budget_that_is_too_small_names_one_that_works(tmp_path):
    target = Target.of(load_config(job(tmp_path)), 1)
    with pytest.raises(UserError, match="too small for 3 sizes") as refusal:
        plan_ladder(target, 1e6, 1)
    least = float(re.search(r"at least --flops (\S+)\.$", str(refusal.value))[1])
    assert len(plan_ladder(target, least, 1).rungs) == 3
    with pytest.raises(UserError, match="too small"):
        plan_ladder(target, least / 1.2, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__overrides": '{"hidden_size": 32, "num_attention_heads": 4}'}, "cannot be shrunk"),
        ({"validation__dataset": None}, "Set validation.dataset"),
        ({"model__pretrained": "some/model"}, "With model.pretrained the job builds on trained"),
        ({"checkpoint__initial_load_path": "step-1"}, "With checkpoint.initial_load_path"),
        ({"lora__rank": 4}, "With lora.rank"),
        ({"distill__teacher": "some/model"}, "With distill.teacher"),
        ({"job__task": "vision_language"}, "shrinks text models"),
        ({"validation__steps": 2, "training__global_batch_size": 600}, "Set validation.tokens"),
        (
            {"training__global_batch_size": None, "parallelism__tensor_parallel_degree": 2},
            "Set training.global_batch_size",
        ),
    ],
)
def test_a_job_that_a_ladder_cannot_foretell_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        ladder.main([*job(tmp_path, **settings), "--flops=1e11"])
    assert not (tmp_path / "run").exists()


def test_a_model_that_cannot_be_scaled_is_not_told_to_unset_what_it_never_set(tmp_path):
    tied_without_gains = TINY | {"model_type": "olmo", "tie_word_embeddings": True}
    with pytest.raises(UserError, match=r"no norm with a gain comes before it\. Train some sizes"):
        ladder.main([*job(tmp_path, tied_without_gains), "--flops=1e11"])


def test_stages_are_refused_and_so_is_a_recipe_that_would_be_written_over(tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text('[[stages]]\nname = "main"\nsteps = 5\n')
    argv = [*job(tmp_path, training__steps=None, job__config_file=recipe), "--flops=1e11"]
    with pytest.raises(UserError, match="Give it the pretraining alone"):
        ladder.main(argv)
    with pytest.raises(UserError, match="would write over"):
        ladder.main([*argv, f"--job.dump_folder={tmp_path}"])

"""A teacher in whole runs: bad ones, resumes, stages, and what is held and saved of it."""

import json
import shutil
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from transformers import Olmo2ForCausalLM

from flame.config.loading import load_config
from flame.config.model import ModelConfig
from flame.data.tokenizers.saving import save_byte_level
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.dtensors import local
from flame.engine.build import build_task
from flame.engine.preflight import preflight
from flame.errors import UserError
from flame.models.check.teacher import check_ids
from flame.tools.validate import job_to_score, validate
from tests.support.jobs import (
    assert_same_curve,
    curve,
    make_trainer,
    read_metrics,
    run_tiny,
    tiny_job,
    trace_job,
    trace_rank,
)
from tests.support.marks import exhaustive
from tests.support.ranks import run_ranks
from tests.support.recipes import SMALLEST, logged, recipe, stage, start, write_inputs
from tests.support.reference import assert_gradients_match, stock_model
from tests.support.teachers import SMALL, TEACHER, plain_distillation, save_teacher


def job(folder, model=SMALLEST, **settings):
    return tiny_job(
        folder, model, **{"distill__teacher": folder / "t", "training__steps": 4} | settings
    )


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({}, {"parallelism__pipeline_parallel_degree": 2}, "pipeline_parallel_degree to 1"),
        ({"max_position_embeddings": 32}, {}, "takes 32 tokens of context .* would get 48"),
        ({"num_key_value_heads": 1}, {"parallelism__tensor_parallel_degree": 2}, "1 key-value"),
        ({}, {"distill__teacher": "./gone"}, "no folder"),
        ({}, {"distill__teacher": Path(__file__).parent}, "flame export .* --lora merged"),
    ],
)
def test_a_teacher_that_does_not_suit_the_job_is_refused_before_launch(
    tmp_path, fields, settings, message
):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/config.json").write_text(json.dumps(TEACHER | fields))
    with pytest.raises(UserError, match=f"^distill.teacher .*{message}"):
        preflight(load_config(job(tmp_path, SMALL, **settings)), 2)


def test_its_other_keys_need_a_teacher_or_the_word_that_there_is_none(tmp_path):
    argv = tiny_job(tmp_path, SMALLEST, distill__weight=0.9, training__steps=1)
    with pytest.raises(UserError, match=r"without distill\.teacher"):
        preflight(load_config(argv), 1)
    assert run_tiny([*argv, "--distill.teacher="]) == 0
    preflight(load_config([f"--job.config_file={tmp_path}/run/job.toml"]), 1)


def swap_two_ids(folder):
    ids = load_tokenizer("bytes").vocabulary()
    save_byte_level(folder, ids | {"a": ids["b"], "b": ids["a"]}, [], None, ["<|endoftext|>"])


def add_a_merge(folder):
    ids = load_tokenizer("bytes").vocabulary()
    save_byte_level(folder, ids | {"zq": 257}, [("z", "q")], None, ["<|endoftext|>"])


def remove(pattern):
    return lambda folder: [file.unlink() for file in list(folder.glob(pattern))]


def grow(folder):
    sizes = {"hidden_size": 2**15, "intermediate_size": 2**18, "num_hidden_layers": 1000}
    (folder / "config.json").write_text(json.dumps(TEACHER | sizes))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "settings", "message"),
    [
        (swap_two_ids, {}, "other ids than the student's, as for 'a'"),
        exhaustive(add_a_merge, {}, "other ids"),
        exhaustive(remove("tokenizer*"), {}, "no tokenizer"),
        exhaustive(remove("*.safetensors"), {}, "weights"),
        (grow, {}, "weights of distill.teacher alone need"),
        (str, {"model__special_tokens": "<|a|>"}, "has not learnt '<|a|>' as id 257"),
        exhaustive(str, {"training__chat_template": "chatml"}, "has not learnt"),
    ],
)
def test_a_bad_teacher_is_refused_before_step_1(tmp_path, spoil, settings, message):
    save_teacher(tmp_path / "t")
    spoil(tmp_path / "t")
    error = run_tiny(job(tmp_path, **settings))
    assert (
        isinstance(error, UserError) and message in str(error) and "distill.teacher" in str(error)
    )
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_dry_run_compares_the_ids(tmp_path):
    save_teacher(tmp_path / "t")
    argv = job(tmp_path, job__dry_run=True)
    preflight(load_config(argv), 1)
    with pytest.raises(UserError, match=r"^distill\.teacher .*has not learnt"):
        preflight(load_config([*argv, "--training.chat_template=chatml"]), 1)
    swap_two_ids(tmp_path / "t")
    with pytest.raises(UserError, match=r"^distill\.teacher .*other ids"):
        preflight(load_config(argv), 1)


def test_the_tokenizers_may_differ_in_their_eos_but_not_in_adding_a_bos(tmp_path):
    def save(name, eos, first):
        library = load_tokenizer("bytes", special_tokens=["<s>"]).as_transformers()
        library.bos_token, library.eos_token = "<s>", eos
        template = TemplateProcessing([*first.split(), "$A"], special_tokens=[("<s>", 257)])
        library.backend_tokenizer.post_processor = template
        library.save_pretrained(tmp_path / name)
        return str(tmp_path / name)

    student = load_tokenizer(save("student", "<|endoftext|>", ""))
    check_ids(ModelConfig(pretrained=save("tuned", "<s>", "")), student, 258)
    with pytest.raises(UserError, match="only one of them adds a BOS"):
        check_ids(ModelConfig(pretrained=save("begun", "<|endoftext|>", "<s>")), student, 258)


def _teachers_kernels(argv):
    trainer = make_trainer(argv)
    trainer.dataloader.close()
    return set(trainer.task.model._teacher.part.decoder.kernels_by_window.values())


@pytest.mark.slow
def test_the_teacher_gets_the_attention_kernel_or_refuses_it(tmp_path):
    save_teacher(tmp_path / "t")
    argv = job(tmp_path, model__attention="eager")
    assert run_ranks(1, _teachers_kernels, argv, init_group=False) == [{"eager"}]
    save_teacher(tmp_path / "t", TEACHER | {"model_type": "olmo2"})
    error = str(run_tiny(job(tmp_path, model__attention="flash")))
    assert error.startswith("distill.teacher") and "flash is not offered for a olmo2" in error


@pytest.mark.exhaustive
@pytest.mark.parametrize("students", [None, "<|a|>"])
def test_a_teacher_may_have_more_added_tokens(tmp_path, students):
    save_teacher(tmp_path / "t", TEACHER | {"vocab_size": 259}, special_tokens=["<|a|>", "<|b|>"])
    assert run_tiny(job(tmp_path, model__special_tokens=students, training__steps=1)) == 0


def _validate(run):
    with job_to_score(str(run), None, [], False) as argv:
        return validate(load_config(argv))[0].values()["val_loss"]


@pytest.mark.slow
def test_a_run_resumes_on_another_layout_with_its_own_teacher_only(tmp_path):
    save_teacher(tmp_path / "t")
    held_out = tmp_path / "held.jsonl"
    held_out.write_text(json.dumps({"text": "a fox that nobody has seen"}))
    argv, run = job(tmp_path, validation__dataset=held_out), tmp_path / "run"
    assert run_tiny([*argv, f"--job.dump_folder={tmp_path / 'whole'}"]) == 0
    assert run_tiny([*argv, "--training.stop_at_step=2"]) == 0

    (tmp_path / "t").rename(tmp_path / "moved")
    save_teacher(tmp_path / "t", seed=2)
    assert "holds another model now" in str(run_tiny(argv))
    save_teacher(tmp_path / "other", seed=3)
    for name in (tmp_path / "other", ""):
        with pytest.raises(UserError, match=r"were trained with distill\.teacher .* it is now"):
            preflight(load_config([*argv, f"--distill.teacher={name}"]), 1)
    moved = [f"--distill.teacher={tmp_path / 'moved'}", "--parallelism.tensor_parallel_degree=2"]
    assert run_tiny([*argv, *moved], ranks=2) == 0

    found, whole = (read_metrics(folder) for folder in (run, tmp_path / "whole"))
    for key in ("loss", "grad_norm", "teacher_kl", "val_loss"):
        values = [[line[key] for line in lines if key in line] for lines in (found, whole)]
        assert values[0] and values[0] == pytest.approx(values[1], abs=1e-4)
    assert "| Distilled from | t, in steps 1 to 4 |" in (run / "README.md").read_text()
    shutil.rmtree(tmp_path / "moved")
    scored = run_ranks(1, _validate, run, init_group=False)[0]
    assert scored == pytest.approx(found[-1]["val_loss"], abs=1e-5)


@pytest.mark.exhaustive
def test_at_weight_0_a_teacher_leaves_no_trace_in_the_run(tmp_path):
    save_teacher(tmp_path / "t")
    alone, run = tmp_path / "alone", tmp_path / "run"
    assert run_tiny(job(tmp_path, distill__teacher=None, job__dump_folder=alone)) == 0
    assert run_tiny(job(tmp_path, distill__weight=0)) == 0
    assert_same_curve(run, alone)
    assert (
        load_file(run / "model.safetensors").keys() == load_file(alone / "model.safetensors").keys()
    )
    sizes = [sum(f.stat().st_size for f in each.rglob("*.distcp")) for each in (run, alone)]
    assert sizes[0] == sizes[1] and len(curve(run)) == 4


@pytest.mark.slow
def test_stages_begin_change_and_end_distillation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    for seed, name in enumerate(["one", "two"]):
        save_teacher(tmp_path / name, seed=seed)
    teachers = {"plain": None, "first": "one", "second": "two", "last": ""}
    stages = [
        stage(name, "steps = 2", *[f'distill.teacher = "{teacher}"'] * (teacher is not None))
        for name, teacher in teachers.items()
    ]
    argv = recipe("r", *stages, distill="temperature = 2")
    assert start(argv, "--training.stop_at_step=5") == 0
    shutil.rmtree("one")
    assert "Steps 3 to 4 were trained with" in str(
        start(argv, "--stages.first.distill.teacher=two")
    )
    assert start(argv) == 0
    lines = read_metrics(Path("exp/r"))
    assert [line["step"] for line in lines if "teacher_kl" in line] == [3, 4, 5, 6]
    assert "one, in steps 3 to 4; two, in steps 5 to 6" in Path("exp/r/README.md").read_text()
    costs = [b - a for a, b in pairwise([0, *logged("r", "flops")])]
    assert costs[2] > 2 * costs[1] and costs[7] == pytest.approx(costs[1], rel=1e-3)


def test_the_flops_have_the_teachers_forward_pass(tmp_path):
    save_teacher(tmp_path / "t", SMALL)
    rows = {"input_ids": torch.zeros(2, 48).numpy()}
    argvs = job(tmp_path, SMALL), job(tmp_path, SMALL, distill__teacher=None)
    taught, alone = (build_task(load_config(argv)).model.flops(rows) for argv in argvs)
    assert taught == pytest.approx(alone * 4 / 3)


def _held(argv):
    trainer = make_trainer(argv)
    with closing(trainer.dataloader):
        list(trainer.steps(2))
    part = trainer.task.model._teacher.part
    kinds = {(p.dtype, p.requires_grad, p.grad) for p in part.module.parameters()}
    record = part.module._get_fsdp_state()._comm_ctx.post_forward_order
    return kinds, sum(local(p).numel() for p in part.blocks[0].parameters()), len(record)


@pytest.mark.slow
def test_a_teacher_is_frozen_sharded_and_in_the_compute_dtype(tmp_path):
    block = save_teacher(tmp_path / "t").model.layers[0]
    argv = job(tmp_path, training__mixed_precision_param="bfloat16", training__global_batch_size=2)
    half = sum(parameter.numel() for parameter in block.parameters()) // 2
    expected = {(torch.bfloat16, False, None)}, half, 0
    assert run_ranks(2, _held, argv, init_group=False) == [expected] * 2


@pytest.mark.exhaustive
def test_adapters_get_the_gradients_of_plain_distillation(tmp_path):
    teacher, base = save_teacher(tmp_path / "t"), save_teacher(tmp_path / "base", SMALL, seed=2)
    settings = {"model__pretrained": tmp_path / "base", "lora__rank": 4, "training__varlen": True}
    argv = job(tmp_path, SMALL, **settings)
    found = trace_job(argv, 2)
    *_, whole = plain_distillation(stock_model(SMALL, base.state_dict()), teacher, argv)
    # B starts at zero, so its gradient is the whole weight's, times A.
    expected = {
        name: whole[name.replace(".lora_B", "")] @ found.weights[name.replace("_B", "_A")].T
        for name in found.gradients
        if "lora_B" in name
    }
    assert expected
    assert_gradients_match({name: found.gradients[name] for name in expected}, expected)


def bend(model, args, output):
    output.logits = output.logits.sin().index_fill(-1, torch.tensor([5]), -torch.inf)


def _trace_with_bent_logits(argv):
    def with_hook(model, config, build=Olmo2ForCausalLM.__init__):
        build(model, config)
        model.register_forward_hook(bend)

    Olmo2ForCausalLM.__init__ = with_hook
    return trace_rank(argv)


@pytest.mark.exhaustive
def test_a_teacher_may_do_anything_to_its_logits(tmp_path):
    teacher = save_teacher(tmp_path / "t", TEACHER | {"model_type": "olmo2"})
    teacher.register_forward_hook(bend)
    argv = job(tmp_path, SMALL, distill__temperature=0.5, training__steps=1)
    found = run_ranks(2, _trace_with_bent_logits, argv, init_group=False)[0]
    *_, gradients = plain_distillation(stock_model(SMALL, found.weights), teacher, argv)
    assert_gradients_match(found.gradients, gradients)

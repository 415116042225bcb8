"""`job.extends` and `[[stages]]`, as they are read, planned and written."""

from dataclasses import asdict
from pathlib import Path

import pytest

from flame.checkpoint.start import Start
from flame.config.loading import load_config
from flame.config.stages import stage_configs
from flame.config.writing import public_toml, split_secrets, to_toml
from flame.engine.lengths import plan_stages
from flame.engine.plan import in_steps
from flame.engine.preflight import log_notices, preflight
from flame.engine.rates import Rates
from flame.errors import UserError

BASE = """
model = { config = "builtin", tokenizer_path = "bytes" }
optimizer.lr = 1.0
lr_scheduler = { warmup_steps = 2, decay_type = "constant" }
training = { dataset = ["mock", "builtin"], data_probs = [1, 3], seq_len = 10, batch_size = 2 }
"""
STAGES = """
[[stages]]
name = "main"
steps = 3
[[stages]]
name = "larger"
tokens = 250
training.batch_size = 3
model.overrides.rope_theta = 5e5
[[stages]]
name = "cooldown"
steps = 4
training.dataset = "https://example.org/a.jsonl?token=hunter2hunter2"
lr_scheduler.decay_type = "linear"
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *flags, **others):
        for name, content in (others | {"job": text}).items():
            path = tmp_path / f"{name.replace('__', '/')}.toml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(content)
        argv = [f"--job.config_file={tmp_path}/job.toml", f"--job.dump_folder={tmp_path}/run"]
        return load_config([*argv, *flags])

    return load


def ends(jobs):
    return [(job.stage.end, job.stage.global_rows) for job in jobs]


def state_at(step, jobs, padded_tokens):
    spans, rows = list(map(asdict, jobs[0].planned_stages)), jobs[0].stage.global_rows
    state = {"step": step, "padded_tokens": padded_tokens, "global_rows": rows, "spans": spans}
    return Start(Path(f"step-{step}"), step, state, has_optimizer=True, own=True)


def planned(config, ranks, start):
    return plan_stages(config, ranks, start, count=None)


def test_later_recipes_win_and_each_is_relative_to_its_child(load, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/model.json").write_text("{}")
    config = load(
        'job.extends = ["lib/a.toml", "b.toml"]\noptimizer.beta1 = 0.3\ntraining.tokens = 1e9',
        "--optimizer.beta2=0.4",
        lib__a='job.extends = "root.toml"\noptimizer = { lr = 1, eps = 1, beta1 = 0.1 }',
        lib__root='model.config = "model.json"\nmodel.overrides.a = 1\ntraining.steps = 5',
        b="optimizer = { lr = 2, beta2 = 0.2 }\nmodel.overrides.b = 2",
    )
    optimizer = config.optimizer
    assert (optimizer.eps, optimizer.lr, optimizer.beta1, optimizer.beta2) == (1, 2, 0.3, 0.4)
    assert config.model.config == str(tmp_path / "lib/model.json")
    assert config.model.overrides == {"a": 1, "b": 2} and config.training.tokens == 10**9
    assert "\nsteps = 5" not in to_toml(config) and config.job.extends == ()


def test_a_cycle_or_a_missing_recipe_is_named_with_the_file_that_asks_for_it(load):
    with pytest.raises(UserError, match=r"b.toml: job.extends makes a cycle: .*job.toml extends "):
        load('job.extends = "a.toml"', a='job.extends = "b.toml"', b='job.extends = "./job.toml"')
    with pytest.raises(UserError, match=r"job.toml: job.extends: .*gone.toml does not exist"):
        load('job.extends = "gone.toml"')
    with pytest.raises(UserError, match=r"a.toml: unknown key training.stepz"):
        load('job.extends = "a.toml"', a="training.stepz = 1")
    doubling = {f"r{n}": f'job.extends = ["r{n + 1}.toml", "r{n + 1}.toml"]' for n in range(40)}
    with pytest.raises(UserError, match="more than 64 recipes"):
        load('job.extends = "r0.toml"', **doubling, r40="")


def test_a_change_holds_until_it_is_changed_and_new_sources_start_afresh(load):
    main, larger, cooldown = stage_configs(load(BASE + STAGES))
    assert [job.training.batch_size for job in (main, larger, cooldown)] == [2, 3, 3]
    assert cooldown.model.overrides == {"rope_theta": 5e5} and main.model.overrides == {}
    assert (larger.training.data_probs, cooldown.training.data_probs) == ((1, 3), ())


def test_stages_share_a_schedule_until_one_has_its_own(load):
    jobs = planned(load(BASE + STAGES), 2, None)
    assert ends(jobs) == [(3, 4), (8, 6), (12, 6)]
    rates = [Rates.of(j).at(step + 1) for j in jobs for step in range(j.stage.start, j.stage.end)]
    assert rates == [0.5, *[1] * 7, 1, 0.75, 0.5, 0.25]


def test_a_resume_on_other_ranks_keeps_every_stages_batch_and_end(load):
    config = load(BASE + STAGES)
    jobs = planned(config, 2, None)
    for step, tokens in [(1, 40), (3, 120), (5, 240), (8, 420), (10, 540)]:
        assert (
            planned(config, 5, state_at(step, jobs, tokens))[0].planned_stages
            == jobs[0].planned_stages
        )
    assert ends(planned(load(to_toml(in_steps(config, jobs))), 5, None)) == ends(jobs)


def test_a_length_in_tokens_holds_when_the_batch_changes_on_a_resume(load):
    jobs = planned(load(BASE, "--training.tokens=395"), 2, None)
    doubled = load(BASE, "--training.tokens=395", "--training.global_batch_size=8")
    assert ends(jobs) == [(10, 4)]
    assert ends(planned(doubled, 2, state_at(4, jobs, 160))) == [(7, 8)]


def test_what_has_been_trained_cannot_change_its_length(load):
    state = state_at(5, planned(load(BASE + STAGES), 2, None), 240)
    with pytest.raises(UserError, match=r"stage 1 \(main\).*steps 1 to 4.*from step 1 to 3"):
        planned(load(BASE + STAGES, "--stages.main.steps=4"), 2, state)
    assert ends(planned(load(BASE + STAGES, "--stages.larger.steps=9"), 2, state))[1] == (12, 6)


def test_stages_are_written_as_they_were_read_and_without_secrets(load):
    config = load(BASE + STAGES, "--stages.larger.optimizer.lr=0.5")
    assert load(to_toml(config)).stages == config.stages
    assert config.stages[1].changes["optimizer.lr"] == 0.5
    assert "hunter2" not in public_toml(config)
    (key, value), *_ = split_secrets(config)[1].items()
    assert load(public_toml(config), f"--{key}={value[0]}").stages == config.stages


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("steps = 1\nmodel.overrides.hidden_size = 8", "model.overrides.hidden_size cannot change"),
        ("steps = 1\nmodel.tokenizer_path = 'gpt2'", "model.tokenizer_path cannot change"),
        ("steps = 1\noptimizer.name = 'Muon'", "optimizer.name cannot change"),
        ("steps = 1\ntraining.seed = 1", "training.seed cannot change"),
        ("steps = 1\ntraining.seq_lem = 1", "Did you mean training.seq_len"),
        ("steps = 1\ntokens = 5", "set the same thing"),
        ("training.seq_len = 8", "give its length"),
        ("steps = 0", "must be at least 1"),
        ("steps = 1\ntraining.dataset = 'gone.jsonl'", "gone.jsonl does not exist"),
        ("steps = 1\nparallelism.tensor_parallel_degree = 3", "The mesh does not fit"),
    ],
)
def test_a_mistake_in_a_later_stage_is_named_with_its_place(load, stage, words):
    text = f'{BASE}[[stages]]\nname = "a"\nsteps = 1\n[[stages]]\nname = "b"\n{stage}'
    with pytest.raises(UserError, match=rf"job.toml, stage 2 \(b\): .*{words}"):
        preflight(load(text), 1)


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("[stages]\nname = 'a'", [], "double brackets"),
        (STAGES.replace("larger", "main"), [], "stage 2: it needs a name of its own"),
        (STAGES, ["--training.steps=5"], "cannot stand beside"),
        (STAGES, ["--stages.mian.steps=5"], "stages are: main, larger, cooldown"),
        (STAGES, ["--checkpoint.enable_checkpoint=false"], "last one's checkpoint"),
    ],
)
def test_what_stages_cannot_do_is_refused(load, text, flags, words):
    with pytest.raises(UserError, match=words):
        preflight(load(BASE + text, *flags), 1)


def test_a_jump_of_the_rate_and_a_beaten_flag_are_told_before_the_run(load, caplog):
    caplog.set_level("INFO")
    log_notices(preflight(load(BASE + STAGES), 2))
    assert "In all: 12 steps, 660 tokens." in caplog.text and "jumps" not in caplog.text
    log_notices(preflight(load(BASE + STAGES, "--lr_scheduler.decay_type=linear"), 2))
    assert "jumps from 0.167 to 1 after step 8" in caplog.text
    assert "From stage cooldown on, its own lr_scheduler.decay_type holds" in caplog.text

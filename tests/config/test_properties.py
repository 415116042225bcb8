import dataclasses
import json
import tomllib
from typing import Any, Literal, get_args, get_origin

import tomli_w
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flame.config.aliases import RIVALS, refusal_of_value
from flame.config.keys import KEYS, SECTIONS
from flame.config.loading import load_config
from flame.config.settings import KNOWN_NAMES
from flame.config.values import split_optional
from flame.config.writing import to_dict, to_toml
from flame.errors import UserError

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
TEXT = st.text(" \t\n\"'\\,=#$[]{}-.0aZ\u00e9\u4e2d", min_size=1, max_size=8).map("x{}".format)
FREE_KEYS = sorted(
    KEYS.keys()
    - {name for _, *others in RIVALS for name in others}
    - {"job.config_file", "model.converters", "model.pretrained", "job.plugins", "job.extends"}
)


def values_of(key, kind):
    kind, _ = split_optional(kind)
    rules = key.rules
    if key.name in ("video.buckets", "video.sample_size"):
        return st.sampled_from([("5x32x48",), ("1x16x16",)])
    if key.name == "optimizer.groups":
        group = st.fixed_dictionaries({"match": st.just("a|b"), "lr_scale": st.floats(0, 9)})
        return st.lists(group, max_size=2).map(tuple)
    if get_origin(kind) is tuple:
        return st.lists(values_of(key, get_args(kind)[0]), max_size=3).map(tuple)
    if get_origin(kind) is dict:
        return st.dictionaries(st.sampled_from("abc"), values_of(key, get_args(kind)[1]))
    if get_origin(kind) is Literal:
        return st.sampled_from([c for c in get_args(kind) if not refusal_of_value(key.name, c)])
    if key.name in ("job.time_limit", "slurm.time"):
        return st.sampled_from(["900", "01:30:00"])
    if key.name == "job.notify_url":
        return st.just("https://example.com/hook")
    if key.name == "slurm.gpus_per_node":
        return st.sampled_from([8, "h100:8"])
    if key.name == "training.chat_template":
        return TEXT.map("{{ eos_token }}".__add__)
    if key.name == "validation.steps":
        return st.sampled_from([-1, 3])
    if kind is Any:
        return TEXT | st.booleans() | st.integers(-9, 9) | st.floats(0, 1)
    low = rules.above if rules.at_least is None else rules.at_least
    high = rules.below if rules.at_most is None else rules.at_most
    if kind is int:
        return st.integers(int(low or 0) + 1, int(high or 2**63) - 1)
    if kind is float:
        return st.floats(low or 0, high or 1e30, exclude_min=True, exclude_max=True)
    return st.booleans() if kind is bool else TEXT


@st.composite
def jobs(draw):
    names = draw(st.lists(st.sampled_from(FREE_KEYS), unique=True, max_size=12))
    return {name: draw(values_of(KEYS[name], KEYS[name].annotation)) for name in names}


def as_recipe(values):
    sections = {}
    for name, value in values.items():
        section, field = name.split(".", 1)
        sections.setdefault(section, {})[field] = value
    return tomli_w.dumps(sections)


def as_flags(values):
    return [f"--{k}={v if isinstance(v, str) else json.dumps(v)}" for k, v in values.items()]


@seeded
@given(jobs(), jobs())
def test_each_key_has_the_value_of_the_highest_source_that_sets_it(load, in_file, in_flags):
    config = load(as_recipe(in_file), *as_flags(in_flags))
    expected = {name: KEYS[name].default for name in FREE_KEYS} | {
        "job.dump_folder": "exp/my recipe"
    }
    for source in (in_file, in_flags):
        for name, value in source.items():
            expected[name] = expected[name] | value if isinstance(value, dict) else value
    assert {name: KEYS[name].value_in(config) for name in FREE_KEYS} == expected


@seeded
@given(jobs(), st.booleans(), st.booleans())
def test_job_toml_loads_back_equal(load, values, only_changes, other_spellings):
    flags = ["--lr_scheduler.warmup_fraction=0.1", "--training.dataset_name=a,,b"]
    config = load(as_recipe(values), *(flags if other_spellings else []))
    text = to_toml(config, only_changes)
    assert "config_file" not in tomllib.loads(text)["job"]
    assert load(text) == config
    sections = {name: dataclasses.asdict(config.section(kind)) for name, kind in SECTIONS.items()}
    assert to_dict(config) == json.loads(json.dumps(sections))


NAMES = st.sampled_from([name for name in KNOWN_NAMES if name != "job.config_file"])
WORDS = st.sampled_from(["nan", "-1", "1e999", "[", "[[]]", "[{}]", "{}", "null", "\udcff", "1_"])
ANYTHING = st.recursive(
    st.text(max_size=4) | st.integers() | st.floats() | st.booleans() | st.dates() | st.times(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


def is_refused_or_round_trips(load, read):
    try:
        config = read()
    except UserError as error:
        return bool(str(error).encode(errors="backslashreplace"))
    return to_dict(load(to_toml(config))) | {"job": 0} == to_dict(config) | {"job": 0}


@settings(seeded, max_examples=400)
@given(NAMES, ANYTHING)
def test_any_value_in_a_file_is_taken_or_refused_with_a_message(load, name, value):
    assert is_refused_or_round_trips(load, lambda: load(as_recipe({name: value})))


@settings(seeded, max_examples=400)
@given(NAMES, st.lists(WORDS | st.text('-.=,1e[]"x ', max_size=5), max_size=3))
def test_any_flag_is_taken_or_refused_with_a_message(load, name, words):
    assert is_refused_or_round_trips(load, lambda: load_config([f"--{name}", *words]))

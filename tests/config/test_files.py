import codecs

import pytest

from flame.config.files import MAX_BYTES, read_json
from flame.errors import UserError

RECIPE = '# r\u00e9sum\u00e9\n[job]\ndescription = """caf\u00e9\nnoir"""\n[training]\nsteps = 7\n'
MODEL = '{\n  "model_type": "caf\u00e9"\n}\n'
WAYS_TO_SAVE = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "crlf twice": lambda text: text.replace("\n", "\r\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("save", WAYS_TO_SAVE.values(), ids=WAYS_TO_SAVE)
def test_a_file_reads_the_same_however_it_was_saved(load, tmp_path, save):
    config = load(save(RECIPE))
    assert (config.job.description, config.training.steps) == ("caf\u00e9\nnoir", 7)
    (tmp_path / "m.json").write_bytes(save(MODEL))
    assert read_json(tmp_path / "m.json", "model.config") == {"model_type": "caf\u00e9"}


def test_a_legacy_code_page_is_harmless_in_a_comment_and_refused_in_a_value(load):
    assert load("# r\u00e9sum\u00e9\ntraining.steps = 7".encode("cp1252")).training.steps == 7
    with pytest.raises(UserError, match=r"job.description .* Save it as UTF-8"):
        load(RECIPE.encode("cp1252"))


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("steps = ", "steps ="),
        ("seed = 2", "overwrite"),
        ("compile = True", "lower case"),
        (r'dataset = "C:\Users\me"', "backslash"),
        ("dataset = \u201ca\u201d", "straight quotes"),
        ("steps\u00a0= 1", "no-break space"),
    ],
)
def test_broken_toml_is_reported_with_its_file_and_line(load, line, hint):
    with pytest.raises(UserError, match=rf"(?s)my recipe.toml, line 3: .*{hint}"):
        load(f"[training]\r\nseed = 1\r\n{line}\r\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1\n"b": 2}', "m.json, line 3"),
        (b'{\n"a": 1,\n}', "comma"),
        (b"// note\n{}", "no comments"),
        (b"```json\n{}\n```", "Markdown fence"),
        (b"", "m.json, line 1"),
        (b"[1]", "one JSON object"),
        (b'{"a": 1, "a": 2}', "a twice"),
        (b"[" * 100_000, "more than 64 levels deep"),
        (b"\xff\xfe{", "not text"),
        (b" " * (MAX_BYTES + 1), "too large"),
    ],
    ids=range(10),
)
def test_bad_json_is_refused(tmp_path, content, message):
    (tmp_path / "m.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_json(tmp_path / "m.json", "model.config")

"""Release d5bdc4c's rows, fresh and resumed, with no constant patched."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from flame.config.data import DataConfig
from flame.data.stream.packed import open_stream
from tests.data.corpus import BYTES
from tests.data.released_rows import FILES, ROWS, STEPS, STOP, digest, settings, write

PINS = json.loads((Path(__file__).with_name("fixtures") / "released-rows.json").read_text())


@pytest.mark.parametrize("name", FILES)
def test_a_large_source_gives_the_released_rows(tmp_path, monkeypatch, name):
    pin, config = PINS[name], DataConfig(**settings(name))
    assert write(tmp_path, name) == pin["files"], "A library now writes other bytes."
    monkeypatch.chdir(tmp_path)
    with closing(open_stream(config, BYTES, global_rows=ROWS)) as fresh:
        assert (digest(fresh, STOP), digest(fresh, STEPS - STOP)) == (pin["before"], pin["after"])
    with closing(open_stream(config, BYTES, global_rows=ROWS, state=pin["position"])) as resumed:
        assert digest(resumed, STEPS - STOP) == pin["after"]

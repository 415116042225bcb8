"""`flame data` on a job with images."""

import json
from pathlib import Path

import pytest

from flame.commands import data
from flame.errors import UserError
from tests.data.pictures import pairs, write_tar


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    return [
        "--job.config_file=configs/quickstart_vision.toml",
        f"--job.dump_folder={tmp_path / 'run'}",
        f"--training.dataset={write_tar(tmp_path / 'a.tar', pairs([3]))}",
        "--training.batch_size=1",
        "--vision.max_images_per_row=2",
    ]


def test_show_prints_rows_with_the_shape_of_their_tiles(job, capsys):
    assert data.main(["show", *job, "--from", "2", "--to", "3"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["step"] for line in lines] == [2, 3]
    for line in lines:
        assert line["text"].count("<image>p3...") == 2
        assert line["tiles_shape"][:2] == [2, 3]


def test_tokenize_refuses_images(job, tmp_path):
    with pytest.raises(UserError, match=r"takes job\.task causal_lm only"):
        data.main(["tokenize", *job, "--output", str(tmp_path / "out")])

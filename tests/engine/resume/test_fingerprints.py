"""What a teacher's fingerprint notices, in files that safetensors has written."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from flame.engine.resume.fingerprints import teacher_fingerprint

SIZES = {"embedding": 2**19, "gate": 1, "empty": 0, "norm": 8192, "up": 2**19}
WEIGHTS = {name: np.arange(size, dtype=np.float32) for name, size in SIZES.items()}


def save(folder, *shards):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors", metadata={"format": "pt"})
    return teacher_fingerprint(str(folder))


@pytest.mark.parametrize(("name", "place"), [("gate", 0), ("norm", 0), ("norm", -1), ("up", 2**18)])
def test_a_change_to_any_tensor_shows(tmp_path, name, place):
    changed = WEIGHTS[name].copy()
    changed[place] += 1
    assert save(tmp_path, WEIGHTS) != save(tmp_path, WEIGHTS | {name: changed})


def test_the_same_tensors_in_other_files_are_the_same_teacher(tmp_path):
    (tmp_path / "b").mkdir()
    save_file({"other_names": WEIGHTS["norm"]}, tmp_path / "b/consolidated.safetensors")
    shards = [{name: WEIGHTS[name]} for name in reversed(WEIGHTS)]
    assert save(tmp_path / "a", WEIGHTS) == save(tmp_path / "b", *shards)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "model.safetensors"])
def test_a_pickled_or_damaged_file_counts_by_its_bytes(tmp_path, file):
    found = set()
    for content in (b"", b"version https://git-lfs", b"\xff" * 100):
        (tmp_path / file).write_bytes(content)
        found.add(save(tmp_path))
    assert len(found) == 3

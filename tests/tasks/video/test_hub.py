import json
import shutil

import pytest

from flame.errors import UserError
from flame.export.run import export_run
from tests.data.servers import HubHandler, serve
from tests.tasks.video.support import LORA, home, in_ranks, train, video_job  # noqa: F401

# ruff: noqa: F811

COMMIT = "a" * 40


def use_hub(url, cache, is_offline=False):
    """The library has read its environment by the time that a rank is forked."""
    from huggingface_hub import constants, hf_api

    constants.ENDPOINT = hf_api.api.endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), is_offline


def merge(run):
    export_run(run, lora="merged", output=run / "merged")


@pytest.mark.slow
def test_a_hub_pipeline_trains_and_exports_at_one_commit(home, tmp_path):
    shutil.copytree(home / "wan", tmp_path / "hub/someone/wan" / COMMIT)
    run = tmp_path / "run"
    with serve(tmp_path / "hub", HubHandler) as server:
        server.main = COMMIT
        hub = (use_hub, server.url, tmp_path / "cache")
        job = video_job(home, run, **LORA, model__pretrained="someone/wan")
        unknown = video_job(home, tmp_path / "other", model__pretrained="someone/else")
        online = {"hub": hub, "train": (train, job), "unknown": (train, unknown)}
        offline = {"no hub": (*hub, True), "offline": (train, [*job, "--training.steps=5"])}
        found = in_ranks(2, online | offline)
        server.main = "b" * 40
        in_ranks(1, {"hub": (use_hub, server.url, tmp_path / "empty"), "merge": (merge, run)})
    assert [status for status, _ in found["train"]] == [0, 0]
    assert found["offline"] == [(0, {}), (0, {})]
    for error, _ in found["unknown"]:
        assert isinstance(error, UserError)
        assert "the hub did not supply" in str(error)
    origin = json.loads((run / "assets/pipeline_origin.json").read_text())
    assert origin == {"format_version": 1, "source": "someone/wan", "commit": COMMIT}
    assert not (run / "base").exists()
    for path in [*(home / "wan/vae").iterdir(), *(home / "wan/text_encoder").iterdir()]:
        assert (run / "merged" / path.relative_to(home / "wan")).read_bytes() == path.read_bytes()

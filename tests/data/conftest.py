import pytest
from huggingface_hub import constants

from tests.data.servers import OLD, HubHandler, serve


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    (tmp_path / "site").mkdir()
    with serve(tmp_path / "site") as server:
        yield server


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    with serve(tmp_path / "hub", HubHandler) as server:
        server.main, server.repo = OLD, tmp_path / "hub/lab/web" / OLD
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_testing")
        yield server

import pytest

from tests.data.servers import serve


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    (tmp_path / "site").mkdir()
    with serve(tmp_path / "site") as server:
        yield server

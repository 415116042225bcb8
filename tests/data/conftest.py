import threading

import pytest

from tests.data.servers import serve


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    (tmp_path / "site").mkdir()
    with serve(tmp_path / "site") as server:
        yield server


@pytest.fixture
def bucket(monkeypatch):
    """moto on loopback, behind a switch that answers some reads with an S3 error."""
    import boto3
    import s3fs
    from moto.backends import get_backend
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)
    faults = {"next": lambda path: None}

    def application(environ, start_response):
        if environ["REQUEST_METHOD"] == "GET" and (status := faults["next"](environ["PATH_INFO"])):
            start_response(f"{status} Fault", [("Content-Type", "application/xml")])
            return [b"<Error><Code>Injected</Code><Message>on purpose</Message></Error>"]
        return moto(environ, start_response)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_MAX_ATTEMPTS": "1",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="corpus")
    yield client, faults
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()
    get_backend("s3").reset()  # It is the process's, and would outlast the server.

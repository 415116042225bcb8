from pathlib import Path

import pytest

import flame
from flame.redaction import redact, redact_code


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@host/a", "https://REDACTED@host/a"),
        ("s3://key:se/cr+et@bucket/a", "s3://REDACTED@bucket/a"),
        ("git+https://token@host/a.git", "git+https://REDACTED@host/a.git"),
        ("s3://host/a?sig=x%2F&se=1: failed", "s3://host/a?sig=REDACTED&se=REDACTED: failed"),
        ("url='http://h/a?k=v'", "url='http://h/a?k=REDACTED'"),
        ("http://h/a?k=v,http://h/b", "http://h/a?k=REDACTED,http://h/b"),
        ("retries exceeded with url: /a?t=v (x)", "retries exceeded with url: /a?t=REDACTED (x)"),
        ('export WANDB_API_KEY="abc"', 'export WANDB_API_KEY="REDACTED"'),
        ("Authorization: Bearer abcdefgh123", "Authorization: Bearer REDACTED"),
        ("pipe:curl -u me:pw http://h/a.tar", "pipe:curl -u REDACTED http://h/a.tar"),
        ("curl --user 'me:pw' -s", "curl --user 'REDACTED' -s"),
        ("wget --http-password=pw -O -", "wget --http-password=REDACTED -O -"),
        ("rclone --s3-secret-access-key k cat", "rclone --s3-secret-access-key REDACTED cat"),
        ("-H 'Authorization: Basic bWU6cHc='", "-H 'Authorization: Basic REDACTED'"),
        ('-H \\"X-Api-Key: abc\\"', '-H \\"X-Api-Key: REDACTED\\"'),
        ("hf_" + "a" * 34, "REDACTED"),
    ],
)
def test_secrets_in_text(text, expected):
    assert redact(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/org/name@main/part-?.jsonl",
        "http://host:8080/name@main",
        'pipe:curl -u "me:$PW" -H "X-Api-Key: $KEY" http://h/a.tar',
        "pipe:python -u read.py --key-column id -u http://h/a.tar",
        "Did you mean training.steps?",
        "export HF_TOKEN=$(cat ~/.token)",
        "step 100000 tokens=128000 is true, in /usr",
    ],
)
def test_ordinary_text_is_kept(text, monkeypatch):
    monkeypatch.setenv("MAX_TOKEN", "128000")
    monkeypatch.setenv("USE_AUTH", "true")
    monkeypatch.setenv("TOKENIZERS_NAME", "training")
    assert redact(text) == text


@pytest.mark.parametrize(
    "name",
    ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "WANDB_API_KEY", "PGPASSWORD"],
)
def test_secrets_from_the_environment(name, monkeypatch):
    monkeypatch.setenv(name, "abc/123+x")
    assert redact("got abc/123+x, or abc%2F123%2Bx") == "got REDACTED, or REDACTED"


def test_a_weak_password_does_not_change_the_code_that_a_snapshot_runs(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "config")
    for path in Path(flame.__file__).parent.rglob("*.py"):
        assert redact_code(text := path.read_text()) == text, path


@pytest.mark.parametrize("unit", ["a-", "x-key-", "://a:b", "A_"])
def test_long_repeats_are_kept(unit):
    """A pattern that tried each start up to the text's end would take hours here."""
    assert redact(text := unit * 200_000) == text


def test_a_password_that_is_a_word_is_hidden_only_as_a_word(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "training")
    kept = "[training] training.steps exp/training pretraining"
    assert redact(f"{kept}, login training failed") == f"{kept}, login REDACTED failed"

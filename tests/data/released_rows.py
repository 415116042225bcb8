"""Sources above 4 MiB in every format, and the rows that they give at the real constants.

`fixtures/released-rows.json` is what `python tests/data/released_rows.py FOLDER` prints with
release d5bdc4c of flame on the path. It never changes.
"""

import base64
import csv
import gzip
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

ROWS, LENGTH, STOP, STEPS = 4, 8192, 90, 260


@cache
def texts():
    """6.9 MB, which stays above 4 MiB when it is compressed. The steps make more than a pass."""
    seeds = (hashlib.shake_128(b"%d" % number) for number in range(4000))
    return [base64.b64encode(s.digest(30 + s.digest(1)[0] * 10)).decode() for s in seeds]


def lines(some, end="\n"):
    return "".join(json.dumps({"id": len(text), "text": text}) + end for text in some).encode()


def table(delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts())])
    return file.getvalue().encode()


def columns(is_parquet):
    file, data = io.BytesIO(), pa.table({"id": range(len(texts())), "text": texts()})
    if is_parquet:
        pq.write_table(data, file, row_group_size=100)
    else:
        with pa.ipc.new_stream(file, data.schema) as writer:
            writer.write_table(data, max_chunksize=100)
    return file.getvalue()


def archive():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as tar:
        for number, text in enumerate(texts()):
            (member := tarfile.TarInfo(f"{number}.txt")).size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


def ids():
    return "".join(
        json.dumps({"input_ids": list(t.encode())}) + "\n" for t in texts()[:900]
    ).encode()


FILES = {
    "jsonl": lambda: {"a.jsonl": lines(texts())},
    "crlf": lambda: {"a.jsonl": b"\xef\xbb\xbf" + lines(texts(), "\r\n\r\n")},
    "many": lambda: {f"{n:02}.jsonl": lines(texts()[n::13]) for n in range(13)},
    "ids": lambda: {"a.jsonl": ids()},
    "gzip": lambda: {"a.jsonl.gz": gzip.compress(lines(texts()), 6, mtime=0)},
    "zstd": lambda: {f"{n}.jsonl.zst": zstandard.compress(lines(texts()[n::5])) for n in range(5)},
    "json": lambda: {"a.json": json.dumps([{"text": text} for text in texts()]).encode()},
    "csv": lambda: {"a.csv": table(",")},
    "tsv": lambda: {"a.tsv": table("\t")},
    "parquet": lambda: {"a.parquet": columns(True)},
    "arrow": lambda: {"a.arrow": columns(False)},
    "text": lambda: {"a.txt": "\n".join(texts()).encode()},
    "tar": lambda: {"a.tar": archive()},
    "tokens": lambda: {"a.jsonl": lines(texts())},
}


def write(folder, name):
    """Writes FOLDER/NAME, and gives a digest of what was written."""
    files, home = FILES[name](), folder / ("source" if name == "tokens" else name)
    assert sum(map(len, files.values())) > 4 << 20
    home.mkdir()
    for file, content in files.items():
        (home / file).write_bytes(content)
    if name == "tokens":
        flags = ["--training.dataset", home, "--output", folder / name]
        subprocess.run(
            [sys.executable, "-m", "flame", "data", "tokenize", *flags],
            check=True,
            capture_output=True,
        )
    return hashlib.sha256(b"".join(files.values())).hexdigest()[:16]


def settings(name):
    return {"dataset": (name,), "seq_len": LENGTH, "varlen": True, "num_workers": 0}


def digest(stream, steps):
    hasher = hashlib.sha256()
    for _ in range(steps):
        batch = next(stream)
        for name in ("input_ids", "labels", "position_ids"):
            hasher.update(batch.arrays[name].tobytes())
        hasher.update(b"%d %d" % (batch.digest, batch.weight))
    return hasher.hexdigest()[:16]


if __name__ == "__main__":
    from flame.config.data import DataConfig

    released = [
        __import__(f"flame.data.{name}", fromlist=[name]) for name in ("stream", "tokenizer")
    ]
    os.chdir(sys.argv[1])
    pins = {}
    for name in FILES:
        pin = pins[name] = {"files": write(Path.cwd(), name)}
        config, tokenizer = DataConfig(**settings(name)), released[1].load_tokenizer("bytes")
        stream = released[0].open_stream(config, tokenizer, global_rows=ROWS)
        pin |= {"before": digest(stream, STOP), "position": stream.state()}
        pin["after"] = digest(stream, STEPS - STOP)
    print("{\n" + ",\n".join(f'"{n}": {json.dumps(pin)}' for n, pin in pins.items()) + "\n}")

"""Build the null GPU for this Python's torch, if it is not built yet, and print its folder."""

import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
CUDA_HEADERS = SITE / "nvidia/cu13/include"
# Only Triton brings the headers under crt/, which the others include.
HEADERS = [CUDA_HEADERS, SITE / "nvidia/nccl/include", SITE / "triton/backends/nvidia/include"]
STOOD_IN_FOR = re.compile(r"(__)?cuda[A-Z]|cu[A-Z]|cublas|nccl[A-Z]|nvml[A-Z]")


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(kind, *files):
    lines = output_of("nm", "--dynamic", f"--{kind}-only", "--format=posix", *files)
    return set(re.findall(r"^\w+", lines, re.MULTILINE))


def wanted_names():
    """What torch links to, and what it and Triton look up by name."""
    names = symbols("undefined", *SITE.glob("torch/lib/*.so"))
    names |= set(re.findall(r"\bcu[A-Z]\w+", (CUDA_HEADERS / "cuda.h").read_text()))
    c10 = (SITE / "torch/lib/libc10_cuda.so").read_bytes()
    names |= {"nvmlInit", *(name.decode() for name in re.findall(rb"nvml[A-Z]\w+", c10))}
    return set(filter(STOOD_IN_FOR.match, names))


def build(folder):
    library, stubs = folder / "libcuda.so.1", folder / "stubs.c"
    gcc = ["gcc", "-std=gnu2x", "-O1", "-fPIC", "-shared", "-o", library]
    gcc += [f"-Wl,-soname,{library.name}", *(f"-isystem{path}" for path in HEADERS)]
    gcc += HERE.glob("device/*.c")
    output_of(*gcc, "-ldl")
    missing = sorted(wanted_names() - symbols("defined", library))
    stubs.write_text("".join(f"int {name}(void) {{ return 0; }}\n" for name in missing))
    output_of(*gcc, stubs, "-ldl")
    for name in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / name).symlink_to(library.name)
    shutil.copy(HERE / "nvidia-smi", folder)


def main():
    if not CUDA_HEADERS.is_dir():
        sys.exit(f"error: the null GPU needs Linux and a CUDA 13 build of torch in {sys.prefix}.")
    if not shutil.which("gcc"):
        sys.exit("error: the null GPU needs gcc 11 or later. Install it.")
    sources = sorted([*HERE.glob("device/*"), HERE / "nvidia-smi", Path(__file__)])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    folder = Path(sys.prefix, f"null-gpu-{digest[:12]}")
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as scratch:
            (built := Path(scratch, "built")).mkdir()
            build(built)
            with suppress(OSError):  # Another process was quicker.
                built.rename(folder)
    print(folder)


if __name__ == "__main__":
    main()

"""What a rank leaves in logs/ after a hang or crash: its stacks and the flight recorder's trace."""

import faulthandler
import logging
import os
import sys
import threading
from pathlib import Path

from flame.config.launch import CommConfig
from flame.log import log_to_file, rank_log_path

# torchfrtrace reads files that are named by a prefix and the rank.
TRACE_PREFIX = "flight-recorder-rank_"


def _flight_recorder_trace() -> bytes | None:
    """The recent collectives, as torch pickles them. torch offers only private calls for this."""
    torch = sys.modules.get("torch")
    c10d = getattr(getattr(torch, "_C", None), "_distributed_c10d", None)
    if torch is None or c10d is None:
        return None
    on_gpu = hasattr(c10d, "_dump_nccl_trace") and torch.cuda.is_initialized()
    return c10d._dump_nccl_trace() if on_gpu else c10d._dump_fr_trace()


class Dumps:
    """Make it before torch is imported, which reads the recorder's variables."""

    def __init__(self, run_folder: Path, rank: int, comm: CommConfig) -> None:
        log_path = rank_log_path(run_folder, rank)
        prefix = str(log_path.parent.resolve() / TRACE_PREFIX)
        self.trace_path = Path(f"{prefix}{rank}") if comm.trace_buf_size else None
        self.writing = threading.Lock()
        # It stays open to the end, because faulthandler writes to it from a signal handler.
        self.log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        # An NCCL timeout ends in an abort, with no Python exception.
        faulthandler.enable(self.log, all_threads=True)
        os.environ["TORCH_FR_BUFFER_SIZE"] = str(comm.trace_buf_size)
        os.environ["TORCH_FR_DUMP_TEMP_FILE"] = prefix
        os.environ["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "1" if comm.trace_buf_size else "0"
        # Tear the process down without first aborting the communicators, which can itself hang.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3")

    def write_stacks(self) -> None:
        log_to_file(logging.ERROR, "The stacks of this rank's threads:")
        faulthandler.dump_traceback(self.log, all_threads=True)

    def write_trace(self) -> None:
        if self.trace_path is None:
            return
        partial = self.trace_path.with_name(f".{self.trace_path.name}.tmp")
        with self.writing:
            try:
                if trace := _flight_recorder_trace():
                    partial.write_bytes(trace)
                    partial.replace(self.trace_path)
                    log_to_file(logging.INFO, f"Wrote the flight recorder to {self.trace_path}")
            # A failure here must not hide the one that is being recorded.
            except Exception as error:
                log_to_file(logging.WARNING, f"Could not dump the flight recorder: {error}")

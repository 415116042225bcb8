"""Keeping a TCP port for a server that has yet to start.

A port that is only picked as free can go to any other program in the seconds that imports take.
`python -m flame.launch.ports` prints a free port, and keeps it until its input ends.
"""

import contextlib
import socket
import sys
from collections.abc import Iterator

from flame.errors import UserError


@contextlib.contextmanager
def reserved_port(port: int = 0) -> Iterator[int]:
    """Hold a port without listening: the system hands it to nobody, yet a server can ask for it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("", port))
        except OSError as error:
            raise UserError(
                f"MASTER_PORT {port} cannot be used: {error.strerror}. "
                "Choose another, or 0 for a free one."
            ) from None
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Elsewhere a second bind would fail.
            holder.close()
        yield port


if __name__ == "__main__":
    with reserved_port() as reserved:
        print(reserved, flush=True)
        sys.stdin.read()

"""What a terminal of 80 columns shows, through a real pseudo-terminal."""

import logging
import os
import pty
import sys
import termios

import pytest

from flame.log import setup_logging
from flame.metrics import progress
from tests.metrics.test_recorder import recorder, report
from tests.support.ranks import run_ranks

NOTICE = "A notice of several words about --some.long-flag and its folder. " * 2


def _show_a_run(run, environment, is_terminal):
    os.environ.pop("NO_COLOR", None)
    os.environ.update({"TERM": "xterm"} | environment)
    reader, writer = pty.openpty() if is_terminal else os.pipe()
    if is_terminal:
        termios.tcsetwinsize(writer, (24, 80))
    sys.stderr = os.fdopen(writer, "w", encoding="utf-8")
    progress.REDRAW_SECONDS, progress.LINES_KEPT = 0, 2
    setup_logging(run / "rank-0.log")
    recording = recorder(run, last_step=8, log_freq=2)
    for step in range(1, 9):
        recording.record(report(step), final=step == 8)
        if step == 3:
            logging.getLogger("flame.test").warning(NOTICE)
    recording.close()
    print("END", file=sys.stderr, flush=True)
    output = b""
    while not output.rstrip().endswith(b"END"):
        output += os.read(reader, 1 << 16)
    return output.decode().rstrip().removesuffix("END")


def shown(run, environment=None, is_terminal=True):
    return run_ranks(1, _show_a_run, run, environment or {}, is_terminal, init_group=False)[0]


def steps_in(lines):
    return [int(line.split("step ")[1][0]) for line in lines if "step " in line]


def test_a_terminal_gets_a_live_line_that_leaves_only_some_behind(tmp_path):
    output = shown(tmp_path, {"NO_COLOR": "1"})
    assert "\033[3" not in output
    rows = output.split("\r\n")
    drawings = [drawing.strip("\r") for row in rows for drawing in row.split("\033[K")]
    assert max(map(len, drawings)) <= 80
    live = [drawing for drawing in drawings if drawing.startswith(("\u2588", "\u2591"))]
    assert sorted(set(steps_in(live))) == list(range(1, 9))
    assert all(word in live[-1] for word in ("loss 0.3333", "tok/s", "GiB", "eta"))
    screen = [row.split("\033[K")[-1] for row in rows]
    assert steps_in(screen) == [1, 4, 8]
    assert screen[-1].strip() == ""
    assert NOTICE.strip() in " ".join(" ".join(screen).split())
    assert steps_in((tmp_path / "rank-0.log").read_text().splitlines()) == [1, 2, 4, 6, 8]


def test_a_warning_is_coloured_on_a_terminal(tmp_path):
    assert "\033[33mwarning: A notice" in shown(tmp_path)


@pytest.mark.parametrize(("environment", "is_terminal"), [({}, False), ({"TERM": "dumb"}, True)])
def test_elsewhere_each_logged_step_gets_a_plain_line(tmp_path, environment, is_terminal):
    output = shown(tmp_path, environment, is_terminal).replace("\r\n", "\n")
    assert not {"\033", "\r"} & set(output)
    assert steps_in(output.splitlines()) == [1, 2, 4, 6, 8]
    assert NOTICE in output


def test_further_terms_of_the_loss_are_shown_and_the_line_still_fits():
    values = {"step": 900, "loss": 3.0, "grad_norm": 1.0, "tokens_per_s": 1e5, "mfu": 0.4}
    values |= {"memory_gib": 61.0, "teacher_kl": 0.5, "mtp_loss": 4.25}
    line = progress.progress_line(values, 10000, 7500)
    assert "loss 3.0000 kl 0.500 mtp 4.25" in line
    assert len(line) <= progress.WIDTH

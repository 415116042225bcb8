import os
import signal
import time
from contextlib import closing

import pytest

from flame.errors import UserError
from flame.tools.bench.case import CaseError
from flame.tools.bench.processes import Spawner
from tests.support.ranks import CONTEXT, is_taken


def end_rank_1(channel, how):
    if os.environ["RANK"] == "0":
        time.sleep(600)  # As if in a collective.
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "exits":
        os.write(2, b"a library's last words\n")
        os._exit(3)
    raise {"mistake": UserError("a bad value"), "fault": KeyError("oops")}[how]


def report_environment(channel):
    channel.send(dict(os.environ))


@pytest.mark.parametrize(
    "how, status, message",
    [
        ("killed", "out of memory", "Killed"),
        ("exits", "failed", "last words\nThe process ended with status 3"),
        ("mistake", "refused", "a bad value"),
        ("fault", "failed", "KeyError: 'oops'"),
    ],
)
def test_one_ranks_end_is_reported_without_waiting_for_the_others(tmp_path, how, status, message):
    started = Spawner(CONTEXT, tmp_path).start(2, f"{__name__}:end_rank_1", how)
    with closing(started), pytest.raises(CaseError) as raised:
        started.answers()
    assert raised.value.status == status
    assert message in raised.value.message


def test_the_ranks_port_is_kept_for_them_until_they_end(tmp_path):
    with closing(Spawner(CONTEXT, tmp_path).start(2, f"{__name__}:report_environment")) as started:
        (port,) = {int(environment["MASTER_PORT"]) for environment in started.answers()}
        assert is_taken(port)
    assert not is_taken(port)


def test_each_cold_case_has_a_compile_cache_of_its_own(tmp_path):
    spawner, caches = Spawner(CONTEXT, tmp_path, is_cold=True), set()
    for _ in range(2):
        with closing(spawner.start(1, f"{__name__}:report_environment")) as started:
            (environment,) = started.answers()
        caches.add(environment["TORCHINDUCTOR_CACHE_DIR"])
    assert len(caches) == 2

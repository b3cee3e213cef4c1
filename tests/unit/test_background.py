import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import Future

from esfusion import background
from esfusion.drive import drive, drive_async
from esfusion.wire import Background, Reply, Request, Wait
from tests.clocks import patiently


def starting(*plans):
    for plan in plans:
        yield [Background(plan)]


def test_a_kind_that_is_full_keeps_no_other_out_and_an_owner_waits_only_for_its_own():
    release, ended = threading.Event(), []

    def send(request):
        if request.path == "/slow":
            release.wait(20)
        return Reply(200, {})

    def slow():
        yield [Request("GET", "/slow")]
        ended.append("slow")

    def quick(further):
        yield [Request("GET", "/quick")]
        yield from starting(*further)
        ended.append("quick")

    drive(starting(*(slow() for _ in range(9))), send, "one")
    drive(starting(quick([quick([])])), send, "other")
    background.finish("other")
    assert ended == ["quick"] * 2
    release.set()
    background.finish("one")
    assert ended.count("slow") == 4


def test_a_process_that_never_closes_its_client_finishes_the_plans_at_exit():
    code = """
import time
from concurrent.futures import Future
from esfusion.drive import drive, drive_async
from esfusion.wire import Background, Request, Wait
def plan():
    yield [Request("GET", "/")]
    print("finished")
drive(([Background(plan())] for _ in [0]), lambda request: time.sleep(0.3))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "finished\n"


@patiently(0.2)
def test_a_pause_does_not_count_against_the_deadline(seconds):
    def pausing():
        yield [Wait(Future(), time.monotonic() + 1.5 * seconds)]
        return "done"

    async def run():
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(seconds) as deadline:
            return await drive_async(pausing(), None, None, deadline), deadline.when() - loop.time()

    result, left = asyncio.run(run())
    assert result == "done"
    assert left <= 1.05 * seconds

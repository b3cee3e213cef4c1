"""How the processes of `make test` divide the tests, and share one set of engines.

The first process starts each engine when a worker asks for it, and stops it when all workers have ended.
"""

import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from socketserver import ThreadingMixIn
from xmlrpc.server import SimpleXMLRPCServer

import pytest

from tests.engines import ENGINES, start_engine

_ADDRESS = pytest.StashKey[str]()
# These go to one worker as a whole, since all their files use something that is slow to make.
_TOGETHER = {
    "tests/security/": "a secured engine",
    "tests/playground/": "a proxy",
    "tests/reports/": "a shop",
    "tests/docs/": "the demo",
    "tests/live/test_demo.py": "the demo",
}
# These are handed out last. Their files are short, so the workers end at nearly the same time.
_LAST = ("tests/contract/", "tests/unit/")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        file = item.nodeid.partition("::")[0]
        group = next((name for start, name in _TOGETHER.items() if file.startswith(start)), file)
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    gc.freeze()  # or each full collection would walk the frameworks' modules and thousands of tests
    if hasattr(session.config, "workerinput"):
        session.items.sort(key=lambda item: [item.nodeid.startswith(start) for start in reversed(_LAST)])


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Tells a worker where to ask for engines."""
    if _ADDRESS not in node.config.stash:
        node.config.stash[_ADDRESS] = _serve_engines(node.config)
    node.workerinput["engines"] = node.config.stash[_ADDRESS]


class _Server(ThreadingMixIn, SimpleXMLRPCServer):
    """While one engine starts, a worker that wants another need not wait."""


def _serve_engines(config):
    stacks, locks = {name: ExitStack() for name in ENGINES}, {name: threading.Lock() for name in ENGINES}
    start_once = functools.cache(lambda name: stacks[name].enter_context(start_engine(name)))

    def url_of(name):
        with locks[name]:
            return start_once(name)

    def stop_all():
        with ThreadPoolExecutor() as pool:
            list(pool.map(ExitStack.close, stacks.values()))

    config.add_cleanup(stop_all)
    server = _Server(("127.0.0.1", 0), logRequests=False)
    config.add_cleanup(server.server_close)
    server.register_function(url_of)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    config.add_cleanup(server.shutdown)
    return f"http://127.0.0.1:{server.server_address[1]}"

"""How the processes of `make test` divide the tests, and share one set of engines.

The first process starts each engine when a worker asks for it, and stops it when all workers have ended.
"""

import functools
import threading
from contextlib import ExitStack
from xmlrpc.server import SimpleXMLRPCServer

import pytest

from tests.engines import start_engine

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
    if hasattr(session.config, "workerinput"):
        session.items.sort(key=lambda item: [item.nodeid.startswith(start) for start in reversed(_LAST)])


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """Tells a worker where to ask for engines."""
    if _ADDRESS not in node.config.stash:
        node.config.stash[_ADDRESS] = _serve_engines(node.config)
    node.workerinput["engines"] = node.config.stash[_ADDRESS]


def _serve_engines(config):
    stack = ExitStack()
    config.add_cleanup(stack.close)
    server = stack.enter_context(SimpleXMLRPCServer(("127.0.0.1", 0), logRequests=False))
    server.register_function(functools.cache(lambda name: stack.enter_context(start_engine(name))), "url_of")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    config.add_cleanup(server.shutdown)
    return f"http://127.0.0.1:{server.server_address[1]}"

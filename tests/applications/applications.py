"""What must hold for any application that is pointed at the proxy, with the config that `esfusion init` writes.

An application is a process that takes its cluster's URL, a name for its index, and a folder for its database as its
last arguments. It reads lines of a command and its arguments, with tabs between them, and answers each in JSON:

    add NAME ABOUT COLOUR SKU    saves a product
    rebuild                      runs the library's own rebuild, or makes the index if there is none
    search TEXT, brown TEXT      its search box, without and with a filter: the names found
    named NAME, count NAME       a look-up by name
"""

import json
import os
import re
import subprocess
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from benchmarks.proxy import running_proxy
from esfusion.cli import main
from tests.engines import unavailable
from tests.entries import http
from tests.proxies import until

HERE = Path(__file__).parent
PRODUCTS = [line.split("\t") for line in (HERE / "products.tsv").read_text().splitlines()]
LOOK_UPS = ("Hiking Boots", "Boots", "Hiking Shoes", "Couch", "Electric Heater")


def with_django_libraries():
    """Returns the environment for a `python -S` that has them."""
    folder = Path(os.environ.get("ESFUSION_TEST_CLIENTS", HERE.parents[1] / ".venv/clients"), "django")
    if not folder.is_dir():
        unavailable("run `make clients` to install the Django libraries")
    return os.environ | {"PYTHONPATH": str(folder)}


@contextmanager
def running(command, **options):
    """Yields a function that sends the application a command, and returns its answer."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes, **options) as process:

        def ask(*words):
            print(*words, sep="\t", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            yield ask
        finally:
            process.terminate()


@contextmanager
def own_indices(url):
    """Yields a name, and then deletes every index that has it in its own."""
    name = f"app{uuid.uuid4().hex[:8]}"
    try:
        yield name
    finally:
        for index in http(url, "GET", f"/*{name}*/_settings", params={"expand_wildcards": "all"}):
            http(url, "DELETE", f"/{index}")


def check_application(command, url, folder, searched="{}", loosen=False, **options):
    """`searched` makes the name that the library searches from the one that it is given. Returns the rule."""
    file = folder / "config.yaml"
    with own_indices(url) as name, ExitStack() as stack:
        with running([*command, url, name, folder], **options) as twin:
            twin("rebuild")
            for product in PRODUCTS:
                twin("add", *product)
            twin("rebuild")
            assert twin("search", "couch") == twin("search", "footwear") == []
            engines_own = look_ups(twin)
        assert engines_own["Hiking Boots"] == (["Hiking Boots"], 1)

        assert main(["init", "--url", url, "--index", searched.format(name), "--config", str(file)]) == 0
        if loosen:
            file.write_text(re.sub(r"(?m)^#(?= *profiles?:)", "", file.read_text()))
        assert main(["embed", "--config", str(file)]) == 0
        proxy = stack.enter_context(running_proxy("--config", file))
        application = stack.enter_context(running([*command, proxy.url, name, folder], **options))

        def check_searches():
            assert application("search", "couch")[0] == "Leather Sofa"
            assert set(application("search", "footwear")[:2]) == {"Hiking Boots", "Rubber Boots"}
            assert application("brown", "outdoor footwear")[0] == "Hiking Boots"
            assert "Rubber Boots" not in application("brown", "rubber boots")
            assert application("search", "qzxvw") == []
            assert look_ups(application) == engines_own

        check_searches()
        application("add", "Mountain Bicycle", "Has two wheels, pedals and twenty gears.", "green", "MB-1013")
        until(lambda: application("search", "bike")[:1] == ["Mountain Bicycle"])
        application("rebuild")
        check_searches()
        assert application("search", "bike")[0] == "Mountain Bicycle"
        assert proxy.metric("outcomes_total", outcome="degraded") == 0
    return yaml.safe_load(file.read_text())["rules"][0]


def look_ups(application):
    return {name: (sorted(application("named", name)), application("count", name)) for name in LOOK_UPS}

import json
import os
import re
import select
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import urllib3

from esfusion.cli import main
from esfusion.clients.cluster import Cluster
from esfusion.errors import EsfusionError
from esfusion.local.demo import (
    BY_MEANING,
    EXAMPLES,
    INDEX,
    NONSENSE,
    docstrings,
    free_port,
    judgments,
    open_demo,
    text_search,
)


@pytest.fixture
def url(engines):
    url = engines("opensearch")
    with suppress(EsfusionError):
        Cluster(url).call("DELETE", f"/{INDEX}")
    yield url
    Cluster(url).call("DELETE", f"/{INDEX}")


@pytest.mark.thorough  # the manual's page runs the demo too
@pytest.mark.usually_on("opensearch")
def test_the_index_gains_vectors_fusion_finds_what_each_leg_misses_and_a_rebuild_keeps_it(engine):
    def ids(hits):
        return [hit["_id"] for hit in hits["hits"]]

    with open_demo(Cluster(engine.url)) as demo:
        assert "embedding" not in str(demo.cluster.call("GET", f"/{INDEX}/_mapping"))
        assert demo.embed(print, lambda done, total: None).examined == len(demo.documents)
        found = ids(demo.search(text_search(BY_MEANING)))
        assert "os.walk" in set(found) - set(ids(demo.search_by_words(text_search(BY_MEANING))))
        assert ids(demo.search(text_search(BY_MEANING, sort=[{"title": "desc"}]))) == sorted(found)[::-1] != found
        assert ids(demo.search(text_search(NONSENSE))) == []

        legs = {wanted: demo.each_leg(query) for query, wanted in EXAMPLES.items()}
        demo.build_index()
        assert ids(demo.search(text_search(BY_MEANING))) == found
        assert demo.embed(print, lambda done, total: None).embedded == 0
        demo.cluster.call("DELETE", f"/{INDEX}")
    finds = [[wanted in [hit.id for hit in hits] for hits in vars(each).values()] for wanted, each in legs.items()]
    assert finds == [[False, True, True], [True, False, True]]


def test_an_index_that_the_demo_did_not_make_is_left_alone(url, capsys):
    Cluster(url).call("PUT", f"/{INDEX}/_doc/1", {"text": "mine"})
    assert main(["demo", "--url", url, "--exit"]) == 2
    assert "did not make" in capsys.readouterr().err
    assert Cluster(url).call("GET", f"/{INDEX}/_doc/1")["_source"] == {"text": "mine"}


@pytest.mark.thorough
def test_a_second_run_serves_the_request_that_it_prints_until_stopped(url, capsys):
    assert main(["demo", "--url", url, "--exit"]) == 0
    out = capsys.readouterr().out
    assert "Embedded 0 documents" in out
    assert "model-labelled" in out
    assert re.search(r"Against compat .*\ncompat .*\nauto +0\.\d+ +[-+]0", out)
    command = [Path(sys.executable).with_name("esfusion"), "demo", "--url", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            playground = next(line.strip() for line in demo.stdout if "/_esfusion/ui" in line)
            curl = next(line for line in demo.stdout if "curl" in line) + demo.stdout.readline()
            hits = json.loads(subprocess.check_output(curl, shell=True))["hits"]
            setup = urllib3.request("GET", playground.partition("#")[0] + "/setup").json()
        finally:
            demo.terminate()
        assert demo.wait() == 0
    assert "vector" not in curl
    assert setup["indices"] == [INDEX]
    assert next(iter(EXAMPLES.values())) in [hit["_id"] for hit in hits["hits"]]


@pytest.mark.thorough
def test_on_a_terminal_the_demo_opens_its_playground(url, tmp_path):
    os.mkfifo(opened := tmp_path / "opened")
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {shlex.quote(str(opened))}\n')
    browser.chmod(0o700)
    command = [Path(sys.executable).with_name("esfusion"), "demo", "--url", url]
    screen, terminal = os.openpty()
    told = os.open(opened, os.O_RDWR)
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"BROWSER": str(browser)}) as demo:
        os.close(terminal)
        try:
            while told not in (ready := select.select([screen, told], [], [], 120)[0]):
                assert ready, "the demo opened nothing"
                assert os.read(screen, 2**16), "the demo ended"
            assert b"esfusion playground" in urllib3.request("GET", os.read(told, 4096).decode().strip()).data
        finally:
            demo.terminate()
    os.close(screen)
    os.close(told)


def test_a_busy_port_gives_way_to_a_free_one():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert free_port(port) != port
    assert free_port(port) == port


def test_every_judged_docstring_is_in_this_python():
    judged = {id_ for grades in judgments().values() for id_ in grades}
    assert judged - {document["_id"] for document in docstrings()} == set()

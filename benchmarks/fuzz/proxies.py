"""Sends the searches through real proxies to real engines, and judges the answers."""

import http.client
import json
import math
import re
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import urllib3

from benchmarks.fuzz import models, settings
from benchmarks.fuzz.mutations import Dice
from benchmarks.fuzz.searches import ALIASES, COLOURS, PIT, PREFIX, SHARDS, WORDS, Case, search_case
from benchmarks.fuzz.tally import Tally
from benchmarks.proxy import Proxy, running_proxy
from esfusion.config import Config
from esfusion.request.parse import without_own_keys
from esfusion.wire import NDJSON, PROFILE_HEADER, Json, Reply, dump_lines

_CALLERS = 3
_NO_SCORE = "a score is missing or not finite"
_ENGINES_SCORE = "200 with a score that the engine gave as not finite"
_TEXT_RULE = {"embedder": "circle", "vector_field": "vec", "text_fields": ["text"]}
CONFIG = {
    "embedders": {"circle": {"function": f"{models.__name__}:embed"}},
    "rerankers": {"sorter": {"function": f"{models.__name__}:rerank"}},
    "profiles": {
        "careful": {"profile": "auto", "rerank": {"with": "sorter", "top": 5, "fields": ["text"], "query": "fox"}},
        "gentle": {"method": "combsum", "complete": True, "depth": 15, "on_leg_failure": "degrade"},
    },
    "pipelines": {"mean": settings.pipeline(Dice(0), 2)},
    "rules": [
        {"index": "*-ruled", "profile": "gentle", "pipeline": "mean"},
        {"index": [f"*-{alias}" for alias in ALIASES[1:]], **_TEXT_RULE},
    ],
    "experiments": {
        kind: {"type": kind, "index": f"*-{kind}", "arms": arms, "log": f"{kind}.jsonl", "log_query_text": True}
        for kind, arms in [
            ("split", ["native", "compat", "careful"]),
            ("shadow", ["rrf", "native"]),
            ("interleave", ["native", "auto"]),
        ]
    },
}


def _call(url: str, method: str, path: str, body: Any = None) -> Any:
    sent = {"body": body, "headers": {"content-type": NDJSON}} if isinstance(body, bytes) else {"json": body}
    response = urllib3.request(method, url + path, timeout=120, **sent)
    if response.status >= 400:
        raise RuntimeError(f"{method} {path}: {response.data.decode()}")
    return response.json()


@contextmanager
def _index(url: str, opensearch: bool, name: str, shards: int) -> Iterator[str]:
    """Yields the id of a point in time of a new index."""
    dice = Dice(0)

    def chunk() -> Json:
        text = " ".join(dice.choices(WORDS, k=dice.randint(0, 7)))
        return dice.some(0.95, text=text, vec=[round(dice.uniform(-1, 1), 2) for _ in range(2)])

    vector: Json = {"type": "dense_vector", "dims": 2, "similarity": "l2_norm"}
    if opensearch:
        vector = {"type": "knn_vector", "dimension": 2, "method": {"name": "hnsw", "engine": "lucene"}}
    searched = {"text": {"type": "text"}, "vec": vector}
    fields = {key: {"type": "keyword"} for key in ("colour", "product")} | {"price": {"type": "integer"}}
    definition = {
        "settings": {"number_of_shards": shards, "number_of_replicas": 0} | ({"knn": True} if opensearch else {}),
        "mappings": {"properties": {**searched, **fields, "parts": {"type": "nested", "properties": searched}}},
        "aliases": {f"{name}-{alias}": {} for alias in ALIASES},
    }
    _call(url, "PUT", f"/{name}", definition)
    try:
        lines = []
        for number in range(60):
            values = dice.some(0.9, colour=COLOURS, product=f"p{dice.randrange(15)}", price=dice.randrange(100))
            lines += [{"index": {"_id": f"d{number}"}}, chunk() | values | {"parts": [chunk(), chunk()]}]
        _call(url, "POST", f"/{name}/_bulk?refresh=true", dump_lines(lines))
        path, key = ("_search/point_in_time", "pit_id") if opensearch else ("_pit", "id")
        yield _call(url, "POST", f"/{name}/{path}?keep_alive=2h")[key]
    finally:
        _call(url, "DELETE", f"/{name}")


@contextmanager
def _proxy(upstream: str, config: Json) -> Iterator[Proxy]:
    root = Path(__file__).parents[2]  # where it finds the models
    with (
        tempfile.TemporaryDirectory() as folder,
        running_proxy("--upstream", upstream, folder=Path(folder), config=config, cwd=root) as proxy,
    ):
        yield proxy


def _faults_of(proxy: Proxy) -> list[str]:
    return [line for line in proxy.log_file.read_text().splitlines() if '"stack":' in line or "Traceback" in line]


def _ask(url: str, case: Case, names: Mapping[str, str], patience: float) -> tuple[str, str | None]:
    """The answer's status, and what is wrong with it."""
    path, body = case.path, case.body
    for mark, name in names.items():
        path, body = path.replace(mark, name), body.replace(mark.encode(), name.encode())
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=patience)) as connection:
        try:
            connection.request("POST", path, body, case.headers)
            response = connection.getresponse()
            data = response.read()
        except TimeoutError:
            return "none", f"no answer in {patience:g} s"
        except (OSError, http.client.HTTPException):
            return "none", "the connection was dropped"
    if "format=yaml" in path and "yaml" in response.headers.get("content-type", "") and response.status < 500:
        return str(response.status), None
    try:
        answer = json.loads(data)
    except (ValueError, RecursionError):
        return str(response.status), f"a {response.status} that is not JSON"
    if response.status == 200 and "filter_path=" in path:
        return "200", None
    items = answer.get("responses") if isinstance(answer, dict) else None
    replies = [Reply(item.get("status", 500), item) for item in items] if items else [Reply(response.status, answer)]
    problem = next(filter(None, map(_problem, replies)), None)
    by_engine = problem == _NO_SCORE and response.headers.get(PROFILE_HEADER) == "native"  # an experiment's arm
    return str(response.status), _ENGINES_SCORE if by_engine else problem


def _problem(reply: Reply) -> str | None:
    if not isinstance(reply.body, dict) or ("hits" if reply.ok else "error") not in reply.body:
        return f"a {reply.status} that is not in the engines' format"
    if reply.status >= 500:
        return f"{reply.status} {reply.cause['type']}: {reply.cause['reason'][:160]!a}"
    hits = reply.body["hits"]["hits"] if reply.ok else []
    for hit in hits:
        score = hit.get("_score")
        if score in ("Infinity", "-Infinity", "NaN"):  # esfusion's own would be null
            return _ENGINES_SCORE
        if not (math.isfinite(score) if isinstance(score, int | float) else score is None and "sort" in hit):
            return _NO_SCORE
    keys = [(hit["_index"], hit["_id"]) for hit in hits if "_id" in hit]
    return "a hit comes twice" if len(set(keys)) < len(keys) else None


def _is_engines_error(problem: str) -> bool:
    """esfusion's own 5xx are these: a fault, a cluster or model that failed it, and a time-out."""
    if problem == _ENGINES_SCORE:
        return True
    return problem.startswith("5") and not re.match(r"50[234] |500 exception: 'esfusion", problem)


def _as_forwarded(case: Case) -> Iterator[Case]:
    """Without esfusion's own keys, which an engine refuses: whole, and then each search of an `_msearch` alone."""
    path, _, query = case.path.partition("?")
    params = [pair for pair in parse_qsl(query, keep_blank_values=True) if pair[0] != "fusion"]
    parts = case.body.split(b"\n") if case.kind == "msearch" else [case.body]
    body = b"\n".join(without_own_keys(part, Config().limits) for part in parts)
    case = replace(case, path=f"{path}?{urlencode(params)}", body=body)
    yield case
    for pair in re.findall(rb".*\n.*\n", case.body) if case.kind == "msearch" else ():
        yield replace(case, body=pair)


def fuzz_searches(engines: Mapping[str, str], seed: int, numbers: Iterable[int], tally: Tally, patience: float) -> None:
    """`engines` has the URLs of "opensearch" and "elasticsearch". A case may take `patience` seconds."""
    prefix = f"test-fuzz-{uuid.uuid4().hex[:8]}"
    with ExitStack() as stack:
        names = {engine: {PREFIX: prefix} for engine in engines}
        proxies = {}
        for engine, url in engines.items():
            for name, shards in SHARDS.items():
                pit = stack.enter_context(_index(url, engine == "opensearch", f"{prefix}-{name}", shards))
                names[engine][PIT + name] = pit
            for configured in (False, True):
                proxies[engine, configured] = stack.enter_context(_proxy(url, CONFIG if configured else {}))

        def run(number: int) -> None:
            case, started = search_case(seed, number), time.monotonic()
            proxy, url = proxies[case.engine, case.configured], engines[case.engine]
            status, problem = _ask(proxy.url, case, names[case.engine], patience)
            if problem and problem.startswith("no answer"):  # an engine that has just started is slow, but only once
                status, problem = _ask(proxy.url, case, names[case.engine], patience)
            tally.slowest = max(tally.slowest, time.monotonic() - started)
            # The engine is at fault if it fails on a mutated part, or answers the same when it is asked directly.
            theirs = problem and case.mutation != "valid" and _is_engines_error(problem)
            if problem and status != "none" and not theirs:
                theirs = any(
                    problem == _ask(url, each, names[case.engine], patience)[1] for each in _as_forwarded(case)
                )
            tally.count(f"{case.kind} search", status)
            if theirs:
                cause = re.sub(r"\d+", "N", str(problem)[4:])
                tally.passed_on.setdefault(f"{case.engine}: {str(problem)[:4]}{cause}", []).append(number)
            elif problem:
                _call(url, "GET", "/_cluster/health")  # without its engine, the run cannot go on
                tally.fail(problem, f"--seed {seed} --search {number}", ascii(case))

        with ThreadPoolExecutor(_CALLERS) as callers:
            list(callers.map(run, numbers))
        for (engine, _), proxy in proxies.items():
            tally.fused += int(proxy.metric("requests_total", route="fused", status="200"))
            for fault in _faults_of(proxy):
                tally.fail(f"a traceback in the log of a proxy for {engine}", f"--seed {seed}", fault)

"""A shop in two indices that share their ids, made by hand, and a user who runs the commands on it.

Each kind of ware has a name, which queries use, and a synonym that only the embedder knows. The best are the synonym's.
"""

import csv
import io
import json
import random
import uuid
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unittest.mock import patch

import yaml

from esfusion.cli import main
from tests.indices import vector_field

KINDS, EACH, DIMS = 40, 6, 48
NAMES = ["".join(letters) + "el" for letters in product("bdgklmnp", "aeiou", "r")]
SYNONYMS = [f"zu{name[::-1]}" for name in NAMES]
FILLER = ["sturdy", "light", "plain", "large", "small", "cheap", "round", "smooth", "bright", "quiet", "soft", "warm"]
ARABIC = "iPhone غطاء أسود جديد"
QUERIES = [f"{NAMES[0]} café heat in slabs", f"{ARABIC} {NAMES[1]}", *NAMES[2:]]

MATCH = {"multi_match": {"query": "{{query}}", "fields": ["title^2", "body"]}}
FILTERED = {"bool": {"must": MATCH, "filter": {"range": {"price": {"lt": 90}}}}}
BOOSTED = {"function_score": {"query": FILTERED, "field_value_factor": {"field": "price", "modifier": "log2p"}}}


def meaning(texts):
    def direction(word):
        rng, known = random.Random(NAMES[SYNONYMS.index(word)] if word in SYNONYMS else word), word in NAMES + SYNONYMS
        return [rng.gauss(0, 1 if known else 0.03) for _ in range(DIMS)]

    return [[sum(parts) for parts in zip(*map(direction, text.split()), strict=True)] for text in texts]


def mistaken(texts):
    """Takes each kind of ware for the next."""
    return meaning([NAMES[NAMES.index(text) + 1] if text in NAMES else text for text in texts])


def mostly_down(texts):
    """Fails on 13 of the first 20 queries."""
    if texts[0] in QUERIES[:13]:
        raise RuntimeError("the model is down")
    return meaning(texts)


def wares(side):
    """The index `new` has a `title`, and the index `old` a `headline`. Only new wares 3 to 5 have the synonym."""
    rng = random.Random(side)
    for kind, n in product(range(KINDS), range(EACH)):
        word = SYNONYMS[kind] if side == "new" and n >= 3 else NAMES[kind]
        body = f"{side} {word} {' '.join(rng.choices(FILLER, k=rng.randint(3, 45)))} end"
        title = {"title" if side == "new" else "headline": f"{side.title()} ware {kind}.{n}"}
        extras = {"price": rng.randrange(100), "maker": f"m{rng.randrange(5)}", "vec": meaning([body])[0]}
        yield f"{kind}-{n}", {"body": body, **title, **extras}


@dataclass
class Shop:
    name: str
    folder: Path
    connection: dict  # the config's keys that lead to the cluster
    said: str = ""  # on stderr, by the last command

    @property
    def both(self):
        return f"{self.name}-*"

    def config(self, embedder="meaning", **more):
        rule = {"index": self.both, "text_fields": ["title", "body"], "vector_field": "vec", "embedder": "ours"}
        embedders = {"ours": {"function": f"tests.reports.shop:{embedder}"}}
        return self.save(".yaml", yaml.safe_dump(self.connection | {"embedders": embedders, "rules": [rule]} | more))

    def judgments(self, index=None, grades=(0, 0, 0, 1, 2, 3), queries=QUERIES):
        """The grades of the new wares, with their index unless that is given."""
        text = io.StringIO()
        csv.writer(text).writerows(
            [["query_id", "query", "index", "doc_id", "grade"]]
            + [
                [f"q{kind}", query, f"{self.name}-new" if index is None else index, f"{kind}-{n}", grade]
                for (kind, query), (n, grade) in product(enumerate(queries), enumerate(grades))
            ]
        )
        return self.save(".csv", text.getvalue())

    def save(self, suffix, content=None):
        path = self.folder / f"{uuid.uuid4().hex[:8]}{suffix}"
        if content is not None:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def run(self, command, data, *options, config=None, template=None, index=None, status=0):
        """Returns what the command prints, or its error."""
        words = [command, data, "--config", config or self.config(), "--index", index or self.both, *options]
        words += ["--template", self.save(".json", template)] if template else []
        few_timings = patch.multiple("esfusion.tuning.record", _WARM_UP=0, _TIMED=1)
        with few_timings, redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
            assert main(list(map(str, words))) == status, errors.getvalue()
        self.said = errors.getvalue()
        return (errors if status else out).getvalue()

    def compare(self, data, *options, **more):
        return json.loads(self.run("compare", data, "--json", *options, **more))


@contextmanager
def open_shop(engine, send, folder, connection):
    """`send(method, path, body)` calls the cluster as its owner."""
    name = f"test-trial-shop-{uuid.uuid4().hex[:8]}"
    settings = {"number_of_replicas": 0} | ({"index.knn": True} if engine.is_opensearch else {})
    fields = {"vec": vector_field(engine, DIMS, "cosine"), "maker": {"type": "keyword"}}
    for side in ("new", "old"):
        send("PUT", f"/{name}-{side}", {"settings": settings, "mappings": {"properties": fields}})
        lines = [line for id_, ware in wares(side) for line in ({"index": {"_id": id_}}, ware)]
        assert not send("POST", f"/{name}-{side}/_bulk?refresh=true", lines)["errors"]
    send("PUT", f"/{name}-new/_alias/{name}.latest", None)
    try:
        yield Shop(name, folder, connection)
    finally:
        send("DELETE", f"/{name}-new,{name}-old", None)

"""Config files that use every key, and mutations of them. They are only loaded, so nothing in them is contacted.

A mutation never touches `plugins`, whose names are imported, and never makes a path that leaves the scratch folder.
"""

import json
import os
import re
import signal
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from benchmarks.fuzz import models, settings
from benchmarks.fuzz.mutations import Dice, Format
from benchmarks.fuzz.tally import Tally
from esfusion.config.file import load_config
from esfusion.config.profile import SETTINGS
from esfusion.config.settings import KEYS
from esfusion.errors import EsfusionError
from esfusion.wire import Json

_MOST_SECONDS = 3  # of processor time, which a busy machine does not stretch
_KEY, _PASSWORD = "Sk7Hq2Zr9Lm4", "Pw3Vx8Tn5Jd6"
# A value is a secret only while it, or its variable, stands nowhere but where a secret does.
_SECRETS = {_KEY: rf"api_key\W[^\n,]{{0,20}}?{_KEY}", _PASSWORD: rf"users\W+alice\W[^\n,]{{0,20}}?{_PASSWORD}"}
_ENVIRONMENT = {"FUZZKEY": _KEY, "FUZZNUMBER": "7", "FUZZODD": "a: [b\n\udc80", "FUZZDIGITS": "1٣", "FUZZEMPTY": ""}
# These are put in last, so that no mutation sees a slash.
_URLS = {
    "URLA": "http://fuzz.invalid:9200",
    "URLB": "https://b.invalid/v1",
    "URLC": f"http://a:{_PASSWORD}c@fuzz.invalid",
}
_FUNCTION = f"{models.__name__}:embed"
_LEG = {"best": [0.1, 2], "queries": 5, "mean": 1, "deviation": 0.5, "quantiles": [0, 1, 2]}
_FITTED = {"version": 1, "legs": {"lexical:text": _LEG}, "probability": {"scores": [0, 1], "chances": [0, 1]}}


def _exploding(first: str, level: str) -> str:
    """Nine levels of aliases that each name the one before nine times."""
    later = (f"&x{n} " + level.replace("ALIASES", ", ".join([f"*x{n - 1}"] * 9)) for n in range(1, 10))
    return f"[&x0 {first}, {', '.join(later)}]"


_TAGS = ("int", "float", "bool", "null", "str", "binary", "timestamp", "set", "omap", "pairs", "seq", "map", "merge")
_YAML = Format(
    tokens=(
        *(
            ".nan",
            ".inf",
            "-.inf",
            "0x1F",
            "0o7",
            "0x_",
            "0b_",
            "1:30",
            "1:" * 3000 + "1",
            "9" * 5000,
            "0x" + "f" * 5000,
        ),
        *("1:" * 200 + "1.5", "2001-02-03", "2001-13-45", "2001-02-03 04:05:06 +99", "~", "=", "<<", "yes", "on"),
        *(r'"\ud83e"', r'"\U00110000"', r'"\UFFFFFFFF"', r'"\0"', "[a, b]", "{[a]: b}", "{{a: b}: c}", "{1: 2, ~: 3}"),
        *(f"!!{tag} {value}" for tag in _TAGS for value in ("a", '""', "[a]", "{a: b}", "{=: a}")),
        *("!!binary YWJj", "!!python%2Fname:fuzzabsent.name ''", "!unknown a", "*absent", "*whole", "&whole a"),
        *("&r [*r]", "&r {a: *r}", "&r {<<: *r}", "&r {profile: *r}", "{<<: a}", "{<<: [{a: b}, c]}", "{<<: *whole}"),
        *(_exploding("[a]", "[ALIASES]"), _exploding("{a: b}", "{<<: [ALIASES]}")),
        *(f'"${{{name}}}"' for name in _ENVIRONMENT if name != "FUZZKEY"),
        *("${FUZZNUMBER}", "${FUZZDIGITS}", "${FUZZABSENT}", "${FUZZABSENT:-1.5}", '"$${a}"', '"${"', '"${:-}"'),
        *("[" * 150 + "]" * 150, "[" * 600 + "]" * 600, "URLA", "URLC"),
    ),
    noise=(
        *(b" ", b"  ", b"\t", b"\n", b"\r", b":", b": ", b"- ", b"? ", b",", b"#", b"'", b'"', b"[", b"]", b"{", b"}"),
        *(b"&", b"*", b"!", b"|", b">", b"%", b"@", b"`", b"---\n", b"%YAML 9.9\n", b"<<: ", b"${", b"&a ", b"*a "),
        *(b"\0", b"\xef\xbb\xbf", b"\xff\xfe", b"\xc3", b"\xc2\x85", *(f"!!{tag} ".encode() for tag in _TAGS)),
    ),
    keys=[key for key in (*KEYS, *SETTINGS, "url", "model", "function", "index", "with", "<<") if key != "plugins"],
)
_PLUGINS = (
    *[f"[{models.__name__}]"] * 12,
    *("[fuzzabsent]", "[.fuzzabsent]", "[fuzzabsent..a]", '["fuzzabsent\\0"]', '["fuzzabsent\\ud83e"]', '[""]', "[1]"),
    *("[[fuzzabsent]]", "fuzzabsent", "{fuzzabsent: 1}", f"[fuzzabsent{'x' * 5000}]", f"[fuzzabsent{'.a' * 2000}]"),
)


def _document(dice: Dice) -> Json:
    def model(**more: Any) -> Json:
        service = {"url": dice.one("URLA", "URLB"), "api_key": dice.one(_KEY, _KEY, "${FUZZKEY}"), "model": "theirs"}
        local = {"model": dice.one("fuzzabsent", ".model")} | dice.some(0.5 * bool(more), pooling="cls", max_tokens=64)
        service |= dice.some(0.5, **{"max_bytes": 500} if more else {"format": ("tei", "cohere")})
        return dict(dice.one(service, service, local, {"function": _FUNCTION}), **dice.some(0.4, timeout=2, **more))

    files = {"cert": "cert.pem", "key": "key.pem"}
    document = dice.some(
        0.2,
        version=1,
        forward_only=(True, False),
        playground=True,
        access_log=True,
        upstream=("URLA", ["URLA", "URLB"], "URLA, URLB"),
        upstream_tls={"ca": "ca.pem", "verify": False, **files},
        tls={"client_ca": "ca.pem", **files},
        listen=("127.0.0.1:9201", "[::1]:0"),
        limits=lambda: (
            dice.some(0.4, nesting=50, legs=9, depth=500, msearch_items=9, search_bytes=9999, in_flight=9)
            | dice.some(0.4, head_bytes=9999, buffered_bytes=99999)
        ),
        timeouts=lambda: dice.some(0.4, connect=1, search=2.5, forward=60, caller=9, notice=0, drain=1),
        pipelines=lambda: {"mean": settings.pipeline(dice, 2)},
    )
    document |= dice.some(0.35, users={"alice": _PASSWORD}, rerankers=lambda: {"sorter": model()})
    document |= dice.some(0.35, embedders=lambda: {"circle": model(query_prefix="query: ", document_prefix="")})
    document |= dice.some(0.4 * ("users" in document), sigv4={"region": "eu-west-1", "service": "aoss"})
    tuned = {"method": "combsum", "normalize": "calibrated", "fitted": "fitted.json", "probability": True}
    profiles = dice.some(0.6, own=lambda: settings.profile(dice, 2, "rerankers" in document))
    profiles |= dice.some(0.2, tuned=tuned, **{"child": ("own", {"profile": "own", "depth": 9})} if profiles else {})
    document |= {"profiles": profiles} if profiles else {}
    rule = {"index": dice.one("docs-*", ["a", "b,c"]), "profile": dice.one("auto", *profiles)}
    rule |= {"pipeline": "mean"} if "pipelines" in document else {}
    if "embedders" in document:
        rule |= {"embedder": "circle", "vector_field": "vec", "text_fields": ["text"], "model_ids": "old"}
    trial = dice.one({"type": "split", "shares": [1, 3]}, {"type": "shadow"}, {"type": "interleave"})
    trial |= {"index": "docs", "arms": ["native", rule["profile"]], "log": "trial.jsonl"}
    trial |= dice.some(0.4, sample=0.5, key_header="X-User", log_query_text=True)
    return document | dice.some(0.3, rules=[rule], experiments={"trial": trial})


def config_case(seed: int, number: int) -> tuple[str, bytes, bytes]:
    """The kind of mutation, the config file, and the file that its `fitted` names."""
    dice = Dice(f"config {seed} {number}")
    document, fitted = _document(dice), json.dumps(_FITTED).encode()
    mutation = dice.one("valid", "values", *["structure"] * 5, *["text"] * 4)
    if mutation == "values":
        _YAML.stretch(dice, document)
    for _ in range(dice.one(1, 1, 2, 3) if mutation == "structure" else 0):
        document = _YAML.mutate(dice, document)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    text = yaml.dump(document, Dumper=dumper, default_flow_style=dice.one(False, None), sort_keys=False, width=200)
    plugins = dice.sometimes(0.1) and isinstance(document, dict) and text[0] != "{"
    data = (dice.one("", "", "&whole\n") + _YAML.written(text)).encode()
    for _ in range(dice.one(1, 1, 2) if mutation == "text" else 0):
        data, fitted = _YAML.damage(dice, data), _YAML.damage(dice, fitted) if dice.sometimes(0.5) else fitted
    for mark, url in _URLS.items():
        data = data.replace(mark.encode(), url.encode())
    if plugins:
        data += f"\nplugins: {_PLUGINS[0] if mutation == 'valid' else dice.choice(_PLUGINS)}\n".encode()
    if mutation == "text" and dice.sometimes(0.1):
        data = data.decode(errors="replace").encode(dice.one("utf-16", "utf-16-be", "utf-32", "utf-8-sig", "utf-7"))
    return mutation, data, fitted


class _Hang(BaseException):
    """Nothing that is under test catches this."""


@contextmanager
def _watchdog() -> Iterator[None]:
    def bark(*_: object) -> None:
        raise _Hang

    before = signal.signal(signal.SIGPROF, bark)
    signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def _load(file: Path, valid: bool) -> tuple[str, str | None]:
    """The outcome, and what is wrong with it."""
    try:
        with _watchdog():
            load_config(file)
    except EsfusionError as error:
        text = file.read_text(errors="replace").replace("${FUZZKEY}", _KEY)
        for secret, place in _SECRETS.items():
            if secret in str(error) and len(re.findall(place, text)) == text.count(secret) > 0:
                return "refused", f"a secret is in the error: {error!a}"
        return "refused", f"a valid file is refused: {error!a}" if valid else None
    except _Hang:
        return "hang", f"no end in {_MOST_SECONDS} s"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return "crash", f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return "loaded", None


def fuzz_configs(seed: int, numbers: Iterable[int]) -> Tally:
    """It needs a process's main thread."""
    tally = Tally()
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, _ENVIRONMENT):
        (folder := Path(scratch, "inner")).mkdir()  # so that `..` is in the scratch folder too
        for number in numbers:
            mutation, data, fitted = config_case(seed, number)
            (folder / "config.yaml").write_bytes(data)
            (folder / "fitted.json").write_bytes(fitted)
            outcome, problem = _load(folder / "config.yaml", mutation == "valid")
            tally.count(f"{mutation} config", outcome)
            if problem:
                tally.fail(problem, f"--seed {seed} --config {number}", ascii(data))
    return tally

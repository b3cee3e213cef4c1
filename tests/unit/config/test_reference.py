import re
from dataclasses import fields, replace
from pathlib import Path

import yaml

from esfusion.config.access import SigV4, Tls, UpstreamTls
from esfusion.config.limits import Limits, Timeouts
from esfusion.config.profile import SETTINGS
from esfusion.config.settings import _OF_VECTOR_INDEX, _TEXT_KEYS, KEYS, Config, read_config
from esfusion.fusion import combine, normalize
from esfusion.fusion.lists import _BUILT_IN

DOCS = Path(__file__).parents[3] / "docs"
ROWS = re.findall(r"^\| `([\w.]+)` \| ?(.*?) ?\|", (DOCS / "configuration.md").read_text(), re.MULTILINE)
SECTIONS = {"limits": Limits, "timeouts": Timeouts, "upstream_tls": UpstreamTls, "tls": Tls, "sigv4": SigV4}


def test_the_reference_lists_every_key_and_no_other():
    inner = [f"{name}.{each.name}" for name, section in SECTIONS.items() for each in fields(section)]
    assert sorted(key for key, _ in ROWS) == sorted([*KEYS, *inner, *SETTINGS])


def test_the_reference_lists_every_key_of_a_rule():
    listed = re.findall(r"^\| `rules\[\]\.(\w+)`", (DOCS / "configuration.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(["index", "profile", "pipeline", *_TEXT_KEYS, *_OF_VECTOR_INDEX])


def test_the_references_defaults_are_the_real_ones():
    stated = {key: yaml.safe_load(default.strip("`")) for key, default in ROWS if default.startswith("`")}
    document = {}
    for key, value in stated.items():
        section, _, name = key.partition(".")
        if section in KEYS and section != "sigv4":
            document[section] = document.get(section, {}) | {name: value} if name else value
    assert read_config(document) == Config()
    assert len(document["limits"]) + len(document["timeouts"]) == len(fields(Limits)) + len(fields(Timeouts))
    assert stated["sigv4.service"] == SigV4("anywhere").service
    settings = {key: value for key, value in stated.items() if key in SETTINGS}
    plain, spelt_out = (Config().profile({"method": "combsum"} | each, None) for each in ({}, settings))
    assert replace(spelt_out, stated=None) == replace(plain, stated=None)


def test_every_method_and_normalizer_is_explained():
    text = (DOCS / "fusion.md").read_text()
    names = _BUILT_IN & {*combine.COMBINERS, *normalize.NORMALIZERS}
    assert [name for name in names if f"`{name}`" not in text] == []

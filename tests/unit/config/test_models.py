import pickle
from dataclasses import dataclass
from functools import partial

import pytest

from esfusion.config.models import read_reranker
from esfusion.errors import SettingError

PATH = ("rerankers", "best")
URL = "http://127.0.0.1:8080/rerank"


@dataclass
class Unhashable:
    def __call__(self, query, texts):
        return [1] * len(texts)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "cross-encoder/ms-marco-MiniLM-L6-v2"},
        {"url": URL, "model": "m", "api_key": "SECRET", "format": "tei", "timeout": 0.5},
        {"function": "package.module:Class.name"},
        {"function": max},
    ],
)
def test_a_spec_keeps_its_settings_and_can_be_hashed_and_pickled(settings):
    spec = read_reranker(settings, PATH)
    assert {key: getattr(spec, key) for key in settings} == settings
    assert spec.name == "best"
    assert {pickle.loads(pickle.dumps(spec))} == {spec}
    assert "SECRET" not in repr(spec)


def test_any_callable_will_do():
    spec = read_reranker({"function": Unhashable()}, PATH)
    assert spec in {spec}
    assert spec.function("q", ["a"]) == [1]
    assert "SECRET" not in repr(read_reranker({"function": partial(max, key="SECRET")}, PATH))


@pytest.mark.parametrize(("given", "kept"), [("abc\n", "abc"), ("", None), (None, None)])
def test_a_key_may_be_empty_or_end_in_a_line_break(given, kept):
    assert read_reranker({"url": URL, "api_key": given}, PATH).api_key == kept


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([{"api_key": "SECRET"}], "best: must be an object"),
        ({"timeout": 1}, "best: needs one of"),
        ({"model": "m", "function": "a:b"}, "model: does not go with `function`"),
        ({"url": URL, "function": "a:b"}, "function: does not go with `url`"),
        ({"model": "m", "api_key": "SECRET"}, "api_key: does not go with `model`"),
        ({"url": URL, "apikey": "SECRET"}, "did you mean api_key"),
        ({"url": URL, "api_key": "SECRET\r\nx: y"}, "api_key: must be ASCII"),
        ({"url": URL, "api_key": ["SECRET"]}, "api_key: must be ASCII"),
        ({"url": "http://me:SECRET@127.0.0.1/rerank"}, "url: must hold neither"),
        ({"url": URL + "?key=SECRET"}, "url: must hold neither"),
        ({"url": "127.0.0.1:8080"}, "url: must be a URL"),
        ({"url": URL, "format": "jina"}, "valid choices: cohere, tei"),
        ({"function": "module.name"}, 'function: must be "package.module:name"'),
        ({"model": 3}, "model: must be text"),
        ({"model": "m", "timeout": 0}, "timeout: must be a finite number"),
    ],
)
def test_a_mistake_names_its_key_and_shows_no_secret(settings, message):
    with pytest.raises(SettingError, match=message) as caught:
        read_reranker(settings, PATH)
    assert "SECRET" not in str(caught.value)

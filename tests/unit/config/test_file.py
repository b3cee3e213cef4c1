from pathlib import Path

import pytest

from esfusion import EsfusionError
from esfusion.config import Config
from esfusion.config.file import load_config


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.yaml")

    return load


def test_the_shipped_file_works_as_it_is():
    config = load_config(Path(__file__).parents[3] / "config.yaml")
    assert (config.upstream, config.host, config.port) == (("http://127.0.0.1:9200",), "127.0.0.1", 9201)
    assert config.profiles[config.rule_for(["articles-2026"]).profile].rule.weights == (0.3, 0.7)


def test_an_empty_file_is_the_defaults(load):
    assert load("# nothing\n") == load("profiles:\nrules:\n") == Config()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load("listen: localhost:1234\r\nupstream: http://x:1\r\n", encoding).port == 1234


def test_values_from_the_environment_stay_values(load, monkeypatch):
    monkeypatch.setenv("K", "20")
    monkeypatch.setenv("INDEX", "a: [b")
    monkeypatch.delenv("UNSET", raising=False)
    config = load(
        "profiles:\n  p:\n    method: rrf\n    k: ${K}\n    depth: ${UNSET:-7}\n"
        "rules:\n- index: ${INDEX}$${K}\n  profile: p"
    )
    assert (config.profiles["p"].rule.k, config.profiles["p"].depth) == (20, 7)
    assert config.rules[0].patterns == ("a: [b${K}",)


def test_a_profile_can_start_from_a_later_one(load):
    profile = load("profiles:\n  a: {profile: b, depth: 5}\n  b: {method: rrf, k: 3}").profiles["a"]
    assert (profile.name, profile.rule.k, profile.depth) == ("a", 3, 5)


def test_a_rule_must_cover_every_index_named(load):
    config = load("rules:\n- {index: [a-*, b], profile: rrf}\n- {index: '*', profile: auto}")
    assert [config.rule_for(names).profile for names in (["a-1", "b"], ["a-1", "c"], ["*"])] == ["rrf", "auto", "auto"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 1\nupstraem: http://x", "line 2: upstraem: unknown setting; did you mean upstream? valid choices: "),
        (
            "profiles:\n  p:\n    k: 1\n    method: rff",
            "line 4: profiles.p.method: unknown value 'rff'; did you mean rrf?",
        ),
        ("profiles:\n  p:\n    depth: 0", "line 3: profiles.p.depth: must be a whole number from 1 to 10000, not 0"),
        ("profiles:\n  p: {weights: 1}", "line 2: profiles.p.weights: must be a list"),
        ("profiles:\n  rrf: {k: 1}", "line 2: profiles.rrf: is built in"),
        ("profiles:\n  a: b\n  b: {profile: a}", "line 3: profiles.b: starts from itself: a -> b -> a"),
        ("profiles:\n  p: {profile: compat, compat_version: 3.10}", "must be a version in quotes"),
        ("rules:\n- index: a\n  profile: nope", "line 3: rules.0.profile: unknown value 'nope'; valid choices: auto, "),
        ("rules:\n- profile: rrf", "line 2: rules.0: needs an `index`"),
        ("listen: 9201", "line 1: listen: must be HOST:PORT"),
        ("\nupstream: localhost:9200", "line 2: upstream: must be a URL"),
        ("upstream: ${ESFUSION_UNSET}", "line 1: upstream: the environment variable ESFUSION_UNSET is not set"),
        ("listen: a:1\nlisten: b:2", "line 2: listen: is given twice; the first is on line 1"),
        ("rules:\n- index: *-logs\n", "line 2: not valid YAML"),
        ("version: 2", "this esfusion reads version 1"),
        ("- a", "line 1: must be an object"),
        (
            "pipelines:\n  p:\n    phase_results_processors:\n    - normalization-processor:\n"
            "        normalization: {technique: minmax}",
            "line 5: pipelines.p.phase_results_processors.0.normalization-processor.normalization.technique: unknown",
        ),
    ],
)
def test_a_mistake_has_its_line_key_and_choices(load, text, message):
    with pytest.raises(EsfusionError) as caught:
        load(text)
    assert message in str(caught.value)


def test_a_password_in_the_upstream_is_refused_and_not_shown(load):
    with pytest.raises(EsfusionError, match="must hold neither credentials") as caught:
        load("upstream: https://admin:hunter2@localhost:9200")
    assert "hunter2" not in str(caught.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(EsfusionError, match=r"cannot read .*absent.yaml"):
        load_config(tmp_path / "absent.yaml")

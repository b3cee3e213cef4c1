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


@pytest.mark.parametrize(
    ("written", "seconds"), [("030", 30), ("08", 8), ("1e1", 10), ("5e-1", 0.5), ("1_000", 1000), ("${WAIT}", 30)]
)
def test_a_number_is_what_it_looks_like(load, monkeypatch, written, seconds):
    monkeypatch.setenv("WAIT", "030")
    assert load(f"timeouts:\n  search: {written}").timeouts.search == seconds


@pytest.mark.parametrize(("written", "weights"), [("[1,2,3]", (1, 2, 3)), ("[0,1]", (0, 1)), ("[0.3,1]", (0.3, 1))])
def test_a_list_needs_no_spaces(load, written, weights):
    assert load(f"profiles:\n  p:\n    weights: {written}").profiles["p"].rule.weights == weights


@pytest.mark.parametrize("name", ["no", "off", "2024", "010", "08", "1e3", "2024-01-31", "1.10"])
def test_a_name_is_what_was_typed(load, name):
    config = load(f"profiles:\n  {name}: rrf\nrules:\n- index: {name}\n  profile: {name}")
    assert (config.rules[0].patterns, config.rules[0].profile) == ((name,), name)


def test_a_leg_may_be_named_like_a_setting(load):
    assert load("profiles:\n  p: {weights: {model: 2, no: 1}}").profiles["p"].rule.weights == {"model": 2, "no": 1}


def test_a_password_of_digits_is_text(load):
    assert load("users:\n  ann: 01234567012345670123").users == {"ann": "01234567012345670123"}


def test_a_switch_takes_words(load):
    rule = "{index: a, embedder: e, vector_field: v, text_fields: t, embed_writes: yes, passages: off}"
    text = load(f"embedders: {{e: {{model: m}}}}\nrules: [{rule}]").rules[0].text
    assert (text.embed_writes, text.passages) == (True, None)
    assert not load("profiles: {fixed: {profile: auto, weigh: off}}").profiles["fixed"].weighs
    config = load("playground: off\naccess_log: Yes\nforward_only: TRUE")
    assert (config.playground, config.access_log, config.forward_only) == (False, True, True)


def test_a_filter_keeps_its_values(load):
    terms = "{terms: {code: [NO, on, 01234, 1.10, 12E3, 2024-01-31, 12:30, 7, 0.5, true]}}"
    config = load(f"pipelines:\n  p:\n    request_processors:\n    - filter_query:\n        query: {terms}")
    values = config.pipelines["p"]["request_processors"][0]["filter_query"]["query"]["terms"]["code"]
    assert values == ["NO", "on", "01234", "1.10", "12E3", "2024-01-31", "12:30", 7, 0.5, True]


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
        ("profiles:\n  p:\n    weights: [0,3, 0,7]", "line 3: profiles.p.weights: seems to have a decimal comma"),
        ("profiles:\n  p:\n    weights: [0,3,0,7]", "decimal comma"),
        ("profiles:\n  p:\n    weights: [1, 1,5]", "decimal comma"),
        ("profiles:\n  p: {weights: {lexical: 0,3, knn: 0,7}}", "decimal comma"),
        ("profiles:\n  p: {depth: 1,000}", "thousands comma"),
        ("timeouts:\n  search: 1:30", "line 2: timeouts.search: must be a finite number"),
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

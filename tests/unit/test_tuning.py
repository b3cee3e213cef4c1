import json
import os
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from esfusion import EsfusionError, fuse
from esfusion.config import Config
from esfusion.config.experiment import read_experiment
from esfusion.config.file import load_config
from esfusion.experiments.log import ArmRun, ExperimentLog, click_record, new_search_id, search_record
from esfusion.fusion.adaptive import CLASSES, classify, read_classes
from esfusion.fusion.fitted import Fitted, LegScores, drift, interpolated
from esfusion.fusion.learned import Forest
from esfusion.ranking.fuse import Ranked
from esfusion.ranking.recording import Documents, Recording
from esfusion.relevance.inputs.activity import judgments_from
from esfusion.request.search import Leg, traits_of
from esfusion.tuning import trees
from esfusion.tuning.config_text import Origin
from esfusion.tuning.record import leg_scores
from esfusion.tuning.save import check_writable, save, serving_advice
from esfusion.tuning.study import Choice

ORIGIN = Origin(Config(upstream=("http://a",)), None, "docs")
NEW = {"method": "rrf", "weights": {"lexical:text": 2.0, "knn:vec": 1.0}}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# mine\nupstream: ${URL:-http://a:1} # why",
        "profiles:\nrules: []\n",
        "profiles: # ours\n    # about a\n    a: rrf # why\n# next\nrules: []\n",
        "profiles:\r\n  tuned:\r\n    method: rrf\r\n    weights:\r\n    - 1\r\n    - 2\r\n  # about b\r\n  b: rrf\r\n",
        "\ufeffprofiles: {a: rrf, tuned: auto}\nlisten: a:1\n",
        "profiles: {}\n",
        "# only\n\n# comments",
        "{version: 1}",
        '{\n  "profiles": {"a": "rrf"},\n  "rules": []\n}\n',
        "profiles: ~\n",
        "profiles: # none yet\n# next\nrules: []\n",
        "# top\n---\nversion: 1 # why\n...\n",
        "  version: 1\n  rules: []\n",
        "profiles:\n  tuned: &t {k: 1}\n  other: *t\n",
        "profiles:\n  base: &b {k: 1}\n  tuned: *b # why\n  other:\n    <<: *b\n    depth: 5\n",
        "profiles:\n  tuned: &t\n    k: 1\n  a:\n    <<: *t\n    depth: 5\n  b: *t\n",
        "profiles:\n  tuned: &t\n    k: 1\n  a: {<<: [*t], depth: 5}\n",
        "profiles:\n  tuned:\n    weights: &w\n    - 1\n    - 2\n  a:\n    weights: *w # why\n",
        "profiles:\n  tuned: # why\n    k: 1 # last\n",
        "profiles:\n  tuned:\n  a: rrf\n",
        "{profiles: null}",
        "---\n# nothing yet\n",
        "profiles:\n  tuned: {k: 1} # why\n\n# next\nrules: []\n",
        "profiles:\n  tuned:\n    weights: [1, 2]\n\n# next\nrules: []\n",
        "profiles:\n  tuned:\n    weights: {a: 1}\n    k: 1\n# next\nrules: []\n",
        "profiles:\n  tuned: rrf\n# next\nrules: []\n",
        "upstream: [http://a:1, 'http://b:2'] # two\nlimits: {legs: 7}\n",
    ],
)
def test_saving_changes_only_the_one_profile(tmp_path, text):
    out = tmp_path / "config.yaml"
    out.write_bytes(text.encode())
    out.chmod(0o600)
    save(out, "tuned", Choice(NEW), ORIGIN)
    before, after = yaml.safe_load(text) or {}, out.read_bytes().decode()
    assert yaml.safe_load(after) == before | {"profiles": (before.get("profiles") or {}) | {"tuned": NEW}}
    assert [line.partition("#")[2] for line in after.splitlines() if "#" in line] == [
        line.partition("#")[2] for line in text.splitlines() if "#" in line
    ]
    assert (out.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o600, [out])


def test_saving_keeps_each_value_as_it_was_typed(tmp_path):
    values = ["01234", "1e3", "1.10", "+1", "0x1F", "1_000", "True", "no", "~", "null", "2020-01-01T10:00:00Z", "'7'"]
    values += ["${NUMBER}", '"${TEXT}"', "${URL:-http://a:1}"]
    text = "users:\n" + "".join(f"  user{place}: {value}\n" for place, value in enumerate(values))
    (out := tmp_path / "config.yaml").write_text(text)
    save(out, "tuned", Choice(NEW), ORIGIN)
    assert out.read_text().startswith(text)


def test_saving_twice_changes_one_line_of_the_example_config(tmp_path):
    text = (Path(__file__).parents[2] / "config.yaml").read_text()
    (out := tmp_path / "config.yaml").write_text(text)
    save(out, "tuned", Choice({"method": "combsum"}), ORIGIN)
    save(out, "tuned", Choice(NEW), ORIGIN)
    kept = [line for line in out.read_text().splitlines() if line != "profiles:" and "tuned:" not in line]
    assert kept == [line for line in text.splitlines() if line != "profiles:"]


@pytest.mark.parametrize("text", ["- a list", "profiles: [unclosed", "profiles: [rrf]"])
def test_a_file_that_cannot_be_changed_safely_is_left_alone(tmp_path, text):
    (out := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(EsfusionError, match="Give --out a new file"):
        save(out, "tuned", Choice(NEW), ORIGIN)
    assert out.read_text() == text


LEG = {"best": [1, 2], "queries": 40, "mean": 1, "deviation": 1, "quantiles": [0, 2]}
STUMP = {"fields": [], "features": ["score"], "roots": [0], "depth": 1, "feature": [0, 0, 0], "threshold": [0, 0, 0]}
STUMP |= {"left": [1, 1, 2], "right": [2, 1, 2], "value": [0, 5, -5]}
VERSION_1 = {
    "version": 1,
    "legs": {"knn:vec": LEG},
    "trees": STUMP,
    "weighting": {"intercepts": {"knn:vec": 0}, "slopes": {"knn:vec": [1]}},
    "probability": {"scores": [0, 1], "chances": [0, 0.5]},
}


def profile_with(folder, fitted):
    (folder / "f.json").write_text(json.dumps(fitted))
    (folder / "c.yaml").write_text("profiles:\n  p: {method: learned, refine: 9, probability: true, fitted: f.json}")
    return load_config(folder / "c.yaml").profiles["p"]


def test_a_file_of_version_1_opens_whole(tmp_path):
    profile = profile_with(tmp_path, VERSION_1)
    assert profile.stored.forest.rescore("ab", {"score": np.array([-1.0, 1.0])}) == {"a": 4, "b": -4}
    assert (profile.probability.at(0.5), profile.stored.fitted.weighting.slopes) == (0.25, {"knn:vec": [1]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "upgrade esfusion"),
        ({"trees": STUMP | {"left": [9, 1, 2]}}, "node that is not there"),
        ({"legs": 1}, "not a file that"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, change, words):
    with pytest.raises(EsfusionError, match=f"line 2: profiles.p.fitted: .*{words}"):
        profile_with(tmp_path, VERSION_1 | change)


def test_the_stored_trees_give_lightgbms_own_scores(monkeypatch):
    rng, boosters, train = np.random.default_rng(0), [], trees.lightgbm.train
    monkeypatch.setattr(trees.lightgbm, "train", lambda *arguments: boosters.append(train(*arguments)) or boosters[0])
    tables = [{name: rng.normal(size=20) for name in ("a", "b", "score")} for _ in range(60)]
    forest = Forest(
        trees.train([(table, (3 * (table["a"] * table["b"] > 0.5)).tolist()) for table in tables], [], 10, 0)
    )
    theirs = boosters[0].predict(np.array(list(tables[0].values())).T)
    assert theirs.std() > 0.05
    assert list(forest.rescore(range(20), tables[0]).values()) == pytest.approx(theirs + tables[0]["score"])


def test_fixed_statistics_keep_a_weak_list_weak():
    calibrated = {"name": "calibrated", "mean": 10, "deviation": 2}
    assert fuse([{"a": 22, "b": 10, "c": 1}], "combsum", normalize=calibrated) == [("a", 1.5), ("b", 0.5), ("c", 0)]
    quantile = {"name": "quantile", "quantiles": [0, 1, 2, 3, 4, 10, 20, 30, 40]}
    assert dict(fuse([{"a": 10, "b": 4}], "combsum", normalize=quantile)) == pytest.approx(
        {"a": 0.8413, "b": 0.5}, abs=1e-4
    )
    assert fuse([{"a": 15}], "combsum", normalize=quantile | {"target": "gaussian"}) == [("a", 5.5)]
    with pytest.raises(ValueError, match="calibrated needs `mean` and `deviation`"):
        fuse([{"a": 1}], "combsum", normalize="calibrated")


@given(st.lists(st.integers(0, 9), min_size=2).map(sorted), st.floats(-1, 10), st.floats(0, 5))
def test_interpolation_never_falls(xs, x, more):
    ys = list(range(len(xs)))
    assert 0 <= interpolated(x, xs, ys) <= interpolated(x + more, xs, ys) <= ys[-1]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        *((query, "navigational") for query in ("XK-4021", "acme login", "example.com", '"moby dick"')),
        *((query, "transactional") for query in ("buy red shoes", "Cheap flights to Oslo")),
        *((query, "informational") for query in ("how to buy a house", "red foxes", "is E4012 serious?", "")),
    ],
)
def test_query_classes(query, name):
    assert classify(query, CLASSES) == name


def test_the_users_patterns_come_first():
    assert classify("How to PAY", read_classes({"transactional": {"patterns": ["* pay*"]}}, ())) == "transactional"


def test_drift_is_rarely_false_and_finds_a_shift():
    rng = np.random.default_rng(0)
    fitted = LegScores(sorted(rng.normal(size=200)), 200, 0, 1, [0, 1])
    assert not any(drift(fitted, rng.normal(size=size)).moved for size in (30, 100, 500) for _ in range(30))
    assert drift(fitted, rng.normal(1, size=100)).moved
    assert not drift(fitted, [99] * 29).moved


def test_clicks_are_corrected_for_position(tmp_path):
    settings = {"type": "shadow", "index": "*", "arms": ["a", "b"], "log": "x", "log_query_text": True}
    experiment, log, rng = (
        read_experiment("e", settings, "ab", ()),
        ExperimentLog(tmp_path / "log"),
        np.random.default_rng(0),
    )
    appeal = {"top": 0.3, "dull": 0, "also dull": 0, "best": 0.9}  # "top" gets more clicks than "best"
    for _ in range(2000):
        search_id, run = new_search_id("e"), ArmRun("a", 1, 4, tuple(("docs", name) for name in appeal))
        log.write(search_record(experiment, search_id, answered="a", arms=[run], query="red  fox"))
        for rank, name in enumerate(appeal, start=1):
            if rng.random() < appeal[name] / rank:
                log.write(click_record(search_id, name))
    log.close()
    assert judgments_from([tmp_path / "log"]).judgments == {"red fox": {"top": 1, "dull": 0, "also dull": 0, "best": 4}}


def test_only_a_star_is_special_in_a_pattern():
    classes = read_classes({"navigational": {"patterns": ["[sale]  *", "where?"]}}, ())
    assert [classify(query, classes) for query in ("[Sale] shoes", "where?")] == ["navigational"] * 2
    assert [classify(query, classes) for query in ("a shoe", "wheres")] == ["informational"] * 2


CALIBRATED = Choice({"method": "combsum", "probability": True}, msgspec.convert(VERSION_1, Fitted))


def test_a_linked_config_opens_by_either_path(tmp_path):
    link, target = tmp_path / "config.yaml", tmp_path / "real" / "config.yaml"
    target.parent.mkdir()
    target.write_text("# mine\n")
    link.symlink_to(target)
    save(link, "calibrated", CALIBRATED, ORIGIN)
    assert link.is_symlink()
    assert all(load_config(path).profiles["calibrated"].probability for path in (link, target))


def test_saving_never_breaks_a_config_that_loads(tmp_path):
    text = "profiles:\n  calibrated: combsum\n  shop: {profile: calibrated, classes: true}\n"
    (out := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(EsfusionError, match=r"would not load .*config.yaml, line 3: profiles.shop.probability"):
        save(out, "calibrated", CALIBRATED, ORIGIN)
    assert out.read_text() == text


@pytest.mark.parametrize(
    ("text", "why"), [("services: {}\n", "not an esfusion config"), ("a: 2020-13-45\n", "not an esfusion")]
)
def test_a_file_is_refused_for_its_true_reason(tmp_path, text, why):
    (out := tmp_path / "compose.yaml").write_text(text)
    with pytest.raises(EsfusionError, match=why):
        check_writable(out, "tuned")


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a file away")
def test_a_config_keeps_its_owner(tmp_path):
    (out := tmp_path / "config.yaml").write_text("")
    os.chown(out, 1234, 5678)
    save(out, "tuned", Choice(NEW), ORIGIN)
    assert (out.stat().st_uid, out.stat().st_gid) == (1234, 5678)


def test_the_user_is_told_when_no_rule_serves_the_profile(tmp_path):
    save(out := tmp_path / "config.yaml", "tuned", Choice(NEW), ORIGIN)
    assert serving_advice(out, "tuned", ORIGIN) == []
    assert (
        "set `profile: calibrated` in the first rule that covers docs" in serving_advice(out, "calibrated", ORIGIN)[0]
    )


@pytest.mark.parametrize(
    "leg",
    [
        lambda name: {"sparse_vector": {"field": name, "query_vector": {"fox": 1}}},
        lambda name: {"neural_sparse": {name: {"query_tokens": {"fox": 1}}}},
        lambda name: {"terms": {"boost": 2, name: ["fox"]}},
    ],
)
def test_legs_without_text_keep_their_ids_when_reordered(leg):
    legs = [Leg(leg("a")), Leg(leg("b"))]
    assert [each.id for each in traits_of(legs)] == [each.id for each in traits_of(legs[::-1])][::-1]


def test_a_leg_with_one_score_is_not_given_a_deviation_of_rounding_noise():
    hits = Ranked("", dict.fromkeys(range(100), 0.6931472), None)
    recordings = [Recording(Documents(), traits_of([Leg({"term": {"a": "b"}})]), [hits])] * 37
    assert leg_scores(recordings)["lexical:term:a"].deviation == 1


SERVED = """
upstream: ${CLUSTER:-https://a.example}
upstream_tls: {ca: certs/ca.pem, verify: true}
users:
  shop: "${SHOP}"
limits:
  legs: ${LEGS}
embedders: {local: {model: ./model}, hub: {model: Xenova/all-MiniLM-L6-v2}}
profiles: {mine: rrf}
experiments: {trial: {type: split, index: other, arms: [rrf, auto], log: logs/trial.jsonl}}
rules:
  - {index: other, profile: rrf}
  - {index: INDEX, profile: mine, text_fields: [title, text], vector_field: vec, embedder: local}
"""


@pytest.fixture
def origin(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", "123456789012")
    monkeypatch.setenv("LEGS", "7")

    def origin(pattern, legs=("lexical:text,title", "knn:vec")):
        (file := tmp_path / "served.yaml").write_text(SERVED.replace("INDEX", pattern))
        file.chmod(0o600)
        return Origin(load_config(file), file, "docs", legs)

    return origin


@pytest.mark.parametrize("pattern", ["docs", "doc*", "[docs, dots]", "nothing"])
@pytest.mark.parametrize("place", ["out.yaml", "elsewhere/out.yaml"])
def test_a_new_file_is_the_given_config_with_the_profile_on_the_index(origin, tmp_path, pattern, place):
    given, out = origin(pattern), tmp_path / place
    out.parent.mkdir(exist_ok=True)
    save(out, "tuned", Choice(NEW), given)
    before, after = given.config, load_config(out)
    assert after.rule_for(["docs"]).profile == "tuned"
    assert after.text_rule_for("docs") == before.text_rule_for("docs")
    assert all(after.rule_for([name]) == before.rule_for([name]) for name in ("other", "docs-2", "dots"))
    assert replace(after, rules=before.rules, profiles=before.profiles) == before
    assert ("${CLUSTER" in out.read_text(), "123456789012" in out.read_text()) == (True, False)
    assert (out.stat().st_mode & 0o777, serving_advice(out, "tuned", given)) == (0o600, [])


@pytest.mark.parametrize("legs", [("lexical:text", "knn:vec"), ("lexical:text,title", "knn:other")])
def test_a_profile_for_other_legs_is_kept_out_of_a_rule_with_text_searches(origin, tmp_path, legs):
    save(out := tmp_path / "out.yaml", "tuned", Choice(NEW), given := origin("docs", legs))
    assert load_config(out).rules == given.config.rules
    assert "would turn hybrid search off" in serving_advice(out, "tuned", given)[0]

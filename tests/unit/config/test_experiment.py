import pickle
from collections import Counter

import pytest

from esfusion.config.experiment import read_experiment
from esfusion.config.profile import BUILT_IN
from esfusion.errors import SettingError

KEYS = [f"user-{number}" for number in range(10_000)]


def read(name="trial", **settings):
    given = {"type": "split", "index": "docs-*", "arms": ["native", "auto"], "log": "trial.jsonl", **settings}
    return read_experiment(name, given, BUILT_IN, ("experiments", name))


def test_defaults_take_everyone_equally_and_log_no_query():
    trial = read()
    assert (trial.shares, trial.sample) == ((0.5, 0.5), 1)
    assert (trial.key_header, trial.log_query_text) == ("x-esfusion-key", False)
    assert pickle.loads(pickle.dumps(trial)) == trial


def test_an_experiment_covers_a_search_only_if_it_covers_each_index():
    trial = read(type="interleave", index=["docs-*, notes", "wiki"])
    assert trial.covers(["docs-1", "notes", "wiki"])
    assert not trial.covers(["docs-1", "mail"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "a b"}, "a name must be text"),
        ({"name": "a\n"}, "a name must be text"),
        ({"type": "spilt"}, "trial.type: .*did you mean split"),
        ({"log": None, "index": None}, "needs `index`, `log`"),
        ({"index": []}, "trial.index: must be text"),
        ({"smaple": 1}, "did you mean sample"),
        ({"arms": ["auto"]}, "two or more profiles"),
        ({"arms": ["auto", "rff"]}, "arms.1: .*did you mean rrf"),
        ({"arms": ["auto", "auto"]}, "names auto twice"),
        ({"type": "shadow", "arms": ["auto", "rrf", "native"]}, "takes two profiles"),
        ({"type": "shadow", "shares": [1, 1]}, "only to a split"),
        ({"shares": [1]}, "1 shares for 2 arms"),
        ({"shares": [1, 0]}, "above 0"),
        ({"sample": 10}, "from 0 to 1"),
        ({"key_header": "X User"}, "a header's name"),
        ({"key_header": "Authorization"}, "holds credentials"),
        ({"log_query_text": "no"}, "true or false"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(SettingError, match=message):
        read(**settings)


def test_keys_keep_their_arm_between_releases():
    trial = read()
    assert "".join(trial.arm_for(key)[0] for key in KEYS[:16]) == "nnanaaanannaanan"
    assert (trial.key_hash("user-0"), trial.seed_for("user-0", "cats")) == ("72b94ddbe2747e89a2482cda", 2217938793)


def test_sampled_keys_are_split_by_the_shares():
    trial = read(arms=["native", "auto", "rrf"], shares=[70, 20, 10], sample=0.5)
    arms = Counter(trial.arm_for(key) for key in KEYS if trial.in_sample(key))
    assert arms == pytest.approx({"native": 3500, "auto": 1000, "rrf": 500}, rel=0.1)


def test_experiments_assign_independently():
    one, other = read("one"), read("other")
    assert sum(one.arm_for(key) == other.arm_for(key) for key in KEYS) == pytest.approx(5000, abs=200)
    assert one.key_hash("user-0") != other.key_hash("user-0")


def test_a_larger_sample_keeps_those_who_took_part():
    none, few, more, everyone = ({*filter(read(sample=share).in_sample, KEYS)} for share in (0, 0.1, 0.3, 1))
    assert set() == none < few < more < everyone == set(KEYS)

"""The checks of the rules themselves: whether each applies where it seems to, and keeps hybrid search on."""

from collections.abc import Iterable

from esfusion.config import Config
from esfusion.config.settings import IndexRule
from esfusion.doctor.findings import Notes
from esfusion.wildcards import covered

_MERGE = "Only the first rule for an index applies, so give that one `embedder` and `text_fields`"


def check_rules(config: Config, notes: Notes) -> None:
    for rule in config.rules:
        for pattern in rule.patterns:
            about, first = notes.on(f"index {pattern}"), config.rule_for([pattern])
            assert first
            if first is rule:
                if rule.adds_a_leg and not (_fuses(config, rule) or _is_rolling_out(config, pattern)):
                    problem = f"hybrid search is off, since the profile {rule.profile} adds no kNN leg to a text search"
                    about.fail(problem, "Choose another profile, or remove `text_fields`")
                check_names(config, [pattern], notes)
            elif (rule.text and not first.text) or (rule.adds_a_leg and not first.adds_a_leg):
                about.fail(f"hybrid search is off, since an earlier rule covers it, the one for {_name(first)}", _MERGE)
            else:
                about.warn("an earlier rule covers it, so its own never applies", "Move that up")


def check_names(config: Config, names: Iterable[str], notes: Notes) -> None:
    """Fails for each name that a rule without an embedder takes out of a later, wider rule's hybrid search."""
    for name in names:
        rules = [rule for rule in config.rules if covered([name], rule.patterns)]
        # A rule for `native` or `compat` is the way to make an exception.
        if not rules or rules[0].text or not _fuses(config, rules[0]):
            continue
        if hidden := next((rule for rule in rules if rule.adds_a_leg and name not in rule.patterns), None):
            problem = f"hybrid search is off, since the rule for {_name(rules[0])} hides the one for {_name(hidden)}"
            notes.on(f"index {name}").fail(problem, f"{_MERGE}. To keep text searches lexical, leave out the last")


def _fuses(config: Config, rule: IndexRule) -> bool:
    return config.profiles[rule.profile or "auto"].mode == "own"


def _name(rule: IndexRule) -> str:
    return ",".join(rule.patterns)


def _is_rolling_out(config: Config, pattern: str) -> bool:
    """Tells whether an experiment tries a fusing profile on the index, while its rule keeps other users without one."""
    arms = [arm for each in config.experiments.values() if each.covers([pattern]) for arm in each.arms]
    return any(config.profiles[arm].mode == "own" for arm in arms)

"""Asks a running proxy what became of each rule's searches, and says which setting would fuse more of them."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from esfusion.config import Config
from esfusion.config.login import split_login
from esfusion.config.settings import TextRule
from esfusion.doctor.findings import Notes
from esfusion.proxy.metrics import REQUIRED_WORDS
from esfusion.proxy.routes import METRICS
from esfusion.routing.decide import DEGRADED, FORWARDED
from esfusion.wildcards import matches

Counts = Counter[tuple[str, str, str]]  # of searches, by outcome, reason and fields


def ask_proxy(config: Config, given: str | None, notes: Notes) -> Mapping[str, Counts]:
    """Returns each rule's counts by its first pattern. The proxy is at the given URL, or where the config has it."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    own = f"{'https' if config.tls else 'http'}://{f'[{host}]' if ':' in host else host}:{config.port}"
    (url, *_), login = split_login(given) if given else ((own,), None)
    headers = {"authorization": login} if (login := login or config.authorization) else {}
    try:
        with urllib3.PoolManager(ssl_context=config.upstream_tls.context() if "https:" in url else None) as pool:
            response = pool.request("GET", url + METRICS, headers=headers, timeout=10, retries=False)
        if response.status != 200:
            raise ValueError(f"it answers with status {response.status}")
        families = list(text_string_to_metric_families(response.data.decode()))
    except (urllib3.exceptions.HTTPError, ValueError) as error:
        if given or not isinstance(error, urllib3.exceptions.NewConnectionError):
            notes.warn(f"cannot ask {url} what it has fused: {error}", "Give its URL and a login with --proxy")
        else:
            notes.ok(f"none runs at {url}. Check again once it has served searches, or give --proxy URL")
        return {}
    counts: dict[str, Counts] = {rule.patterns[0]: Counter() for rule in config.rules}
    for name, labels, count, *_ in (sample for family in families for sample in family.samples):
        if name == "esfusion_rule_searches_total" and labels["index"] in counts:
            counts[labels["index"]][labels["outcome"], labels["reason"], labels["fields"]] += int(count)
    return counts


def check_traffic(counts: Counts, rule: TextRule | None, uncovered: Collection[str], notes: Notes) -> None:
    """`uncovered` are the index's text fields that the rule does not cover."""
    fused = sum(count for (outcome, _, _), count in counts.items() if outcome == "fused")
    if not (total := counts.total()):
        return notes.ok("the proxy has had no search for it yet")
    notes.ok(f"the proxy has fused {fused / total:.0%} of its searches ({fused:,} of {total:,})")
    for (outcome, reason, named), count in counts.most_common():
        fields = named.split(",") if named else []
        searches = f"{count:,} {'search' if count == 1 else 'searches'}"
        meaning = (FORWARDED | DEGRADED).get(reason)
        said = f"{searches}{f' on {named}' if named else ''}, {outcome}; reason={reason}: {meaning}"
        unlisted = [name for name in sorted(uncovered) if any(matches(each, name) for each in fields)]
        if reason == REQUIRED_WORDS:
            fix = "If that is a search box and no look-up, give its profile `loosen: true`"
            notes.ok(f"{searches} required every word, and gained no hits by meaning. {fix}")
        elif rule and reason == "no_text" and unlisted:
            fix = f"If users type that text, set `text_fields: {_listed(rule.fields, unlisted)}`"
            notes.problem("warn" if fused else "fail", said, f"{fix} and `embed_fields: {_listed(rule.embedded)}`")
        elif rule and reason == "narrow_filter" and fields:
            notes.warn(said, f"Set `filter_fields: {_listed(rule.filter_fields, fields)}`, and run `esfusion embed`")
        elif reason == "two_texts":
            notes.warn(said, "If one of those fields is only filtered by, take it out of `text_fields`")
        elif outcome == "degraded":
            notes.warn(said, "Run `esfusion embed`" if reason.endswith("vectors") else "See the proxy's log")
        elif reason:
            notes.ok(said)
    return None


def _listed(names: Iterable[str], more: Iterable[str] = ()) -> str:
    return json.dumps(list(dict.fromkeys([*names, *more])), ensure_ascii=False)

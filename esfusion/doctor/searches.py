"""What becomes of the application's searches: of a saved one, and of those that a running proxy has counted."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from esfusion.config import Config
from esfusion.config.access import split_login
from esfusion.config.settings import TextRule
from esfusion.corpus.files import read_text
from esfusion.doctor.findings import Notes
from esfusion.errors import EsfusionError
from esfusion.proxy.metrics import REQUIRED_WORDS
from esfusion.proxy.routes import METRICS
from esfusion.request.body import parse_body
from esfusion.routing import Fuser, search_endpoint
from esfusion.routing.call import Outcome, as_reply
from esfusion.routing.decide import DEGRADED, FORWARDED
from esfusion.search.report import Report
from esfusion.wildcards import matches
from esfusion.wire import Json, Plan, Reply, dumps

Counts = Counter[tuple[str, str, str]]  # of searches, by outcome, reason and fields


@dataclass(frozen=True, slots=True)
class SavedRequest:
    endpoint: tuple[str, str]
    params: dict[str, str]
    body: Json


def read_request(file: Path, index: str | None) -> SavedRequest:
    """Reads a search's body, or an object with its `path` and its `body`."""
    try:
        saved = parse_body(read_text(file).encode())[0]
    except (ValueError, RecursionError) as error:
        raise EsfusionError(f"{file} is not valid JSON: {error}") from error
    if not isinstance(saved, dict):
        raise EsfusionError(f"{file} must hold one search, as a JSON object")
    if "path" not in saved:
        if not index and "pit" not in saved:
            raise EsfusionError(f"name the index that {file} searches with --index")
        return SavedRequest((quote(index or "", safe=",*"), "_search"), {}, saved)
    path, _, query = str(saved["path"]).partition("?")
    endpoint, body = search_endpoint("POST", path), saved.get("body", {})
    if not endpoint or endpoint[1].startswith("_msearch") or not isinstance(body, dict):
        raise EsfusionError(f"{file}: `path` must be that of one search, such as /shop/_search, and `body` an object")
    return SavedRequest(endpoint, dict(parse_qsl(query, keep_blank_values=True)), body)


def explain_request(config: Config, request: SavedRequest, notes: Notes) -> Plan[None]:
    """Says whether the request is fused, degraded, forwarded or refused, and why."""
    events: list[object] = []
    fuser = Fuser(replace(config, experiments={}))  # a check must not be logged as a search
    # It would be left open, and does not change the outcome.
    params = {key: value for key, value in request.params.items() if key not in ("scroll", "filter_path")}
    plan = fuser.plan(request.endpoint, params, dumps(request.body), {}, events.append)
    answer = (yield from plan) if plan else None
    outcome = next((event for event in events if isinstance(event, Outcome)), None)

    if isinstance(answer, Reply) and not answer.ok:
        notes.fail(f"is refused with {answer.status}: {answer.cause['reason']}", "")
    elif not outcome:
        uncovered = "no rule covers it, and it has nothing to fuse"
        why = "the config has `forward_only`" if config.forward_only else uncovered
        notes.warn(f"is forwarded, since {why}", "Add a rule for its index" if not config.forward_only else "")
    elif outcome.kind == "fused":
        notes.ok(f"fused, {_describe(events)}")
    elif outcome.kind == "degraded" and isinstance(answer, Reply):
        errors = answer.body.get("fusion", {}).get("errors", {}).values()
        fields = ", ".join(outcome.fields) or "the field that it filters by"
        fix = {
            "narrow_filter": f"Add {fields} to the rule's `filter_fields`, and run `esfusion embed`",
            "missing_vectors": "Run `esfusion embed`",
        }
        causes = " ".join(error["reason"] for error in errors)
        notes.fail(f"{outcome}: {DEGRADED[str(outcome.reason)]}", fix.get(str(outcome.reason), causes))
    elif outcome.reason == "no_text":
        notes.warn(f"{outcome}: {FORWARDED['no_text']}", _advice_on_text_fields(fuser, request))
    else:
        cause = as_reply(outcome.cause).cause["reason"] if outcome.cause else ""
        notes.warn(f"{outcome}: {FORWARDED[str(outcome.reason)]}", cause)


def _advice_on_text_fields(fuser: Fuser, request: SavedRequest) -> str:
    """Names the fields that the rule lists, since the usual cause is a search of a field that is not among them."""
    index = unquote(request.endpoint[0])  # empty under a point in time, whose rule only the plan knows
    rule = fuser.call(index).text_rule if index else None
    listed = f"Those are: {', '.join(rule.fields)}. " if rule else ""
    return f"{listed}If its text is in another field, add that to text_fields"


def _describe(events: list[object]) -> str:
    report = next(event for event in events if isinstance(event, Report))
    legs = " and ".join(f"{leg.hits} from the {leg.kind} leg" for leg in report.legs)
    return f"by the profile {report.profile.name}, of {legs}"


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

"""Explains what becomes of one request, by running it as the proxy would."""

from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote

from esfusion.config import Config
from esfusion.corpus.files import read_text
from esfusion.doctor.findings import Notes
from esfusion.errors import EsfusionError
from esfusion.request.body import parse_body
from esfusion.routing import Fuser, search_endpoint
from esfusion.routing.call import Outcome, as_reply
from esfusion.routing.decide import DEGRADED, FORWARDED
from esfusion.search.report import Report
from esfusion.wire import Json, Plan, Reply, dumps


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

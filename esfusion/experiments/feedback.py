"""Reads what an application tells of its users: a click, or a named event with a value."""

import unicodedata
from typing import Any

from esfusion import checks
from esfusion.errors import EsfusionError, SettingError
from esfusion.experiments.log import MAX_VALUE, Click, Event, click_record, event_record, experiment_of
from esfusion.wire import loads

MAX_FEEDBACK_BYTES = 8192  # room for the longest of each text, with every character escaped
# Those of `id` and `index` are the engines' own limits.
_MAX_BYTES = {"search_id": 100, "id": 512, "index": 255, "event": 100, "event_id": 100}


def event_name(text: str) -> str:
    """Returns the one spelling under which an event is counted."""
    return unicodedata.normalize("NFC", text).strip().lower()


def read_feedback(body: Any) -> Click | Event:
    """Reads a caller's feedback, from the bytes of a request or from an object."""
    given = _checked(_parsed(body) if isinstance(body, bytes) else body)
    event = checks.text(event_name(given.pop("event", "click")), ("feedback", "event"))
    if "search_id" not in given or (event == "click" and "id" not in given):
        problem = "needs the `search_id` of a response, and the `id` of the clicked hit or an `event`"
        raise SettingError(("feedback",), problem)
    experiment_of(given["search_id"])
    if event != "click":
        return event_record(event=event, **given)
    if "value" in given:
        raise SettingError(("feedback", "value"), "a click has none; name the `event`, such as purchase")
    return click_record(given["search_id"], given["id"], given.get("index"))


def _parsed(body: bytes) -> Any:
    if len(body) > MAX_FEEDBACK_BYTES:
        raise EsfusionError(f"feedback: must be at most {MAX_FEEDBACK_BYTES} bytes", status=413)
    try:
        return loads(body)
    except (ValueError, RecursionError) as error:
        raise EsfusionError('feedback: must be JSON, such as {"search_id": "...", "id": "..."}') from error


def _checked(body: Any) -> dict[str, Any]:
    fields = checks.mapping(body, ("feedback",), (*_MAX_BYTES, "value"))
    given = {key: value for key, value in fields.items() if value is not None}
    if type(given.get("event_id")) is int:  # an order's number
        given["event_id"] = str(given["event_id"])
    if "value" in given:
        given["value"] = checks.number(given["value"], ("feedback", "value"), -MAX_VALUE, MAX_VALUE)
    for key, most in _MAX_BYTES.items():
        if key in given and len(checks.text(given[key], ("feedback", key)).encode(errors="replace")) > most:
            raise SettingError(("feedback", key), f"must be at most {most} bytes")
    return given

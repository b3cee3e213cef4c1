"""The one way in: a caller's request becomes a plan, or is left alone."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from esfusion.config import Config
from esfusion.config.profile import BUILT_IN
from esfusion.engines.facts import Facts
from esfusion.errors import SettingError
from esfusion.search.filter_path import filtered
from esfusion.search.multi import plan_multi
from esfusion.search.route import Call, Forward, plan_search
from esfusion.wire import Plan, Reply

_SEARCH = re.compile(r"/?(?:(_all|[^/_][^/]*)/)?(_search|_msearch)/?")


def search_endpoint(method: str, path: str) -> tuple[str, str] | None:
    """The target and the endpoint, if this is a request that may be fused."""
    match = _SEARCH.fullmatch(path) if method in ("GET", "POST") else None
    return (match[1] or "", match[2]) if match else None


@dataclass(frozen=True, slots=True)
class Fuser:
    """Plans the searches of one cluster."""

    config: Config = field(default_factory=Config)
    choice: Any = None  # a client's `fusion=`
    facts: Facts = field(default_factory=Facts)

    def __post_init__(self) -> None:
        if self.choice is not None:
            try:
                self.config.profile(self.choice, BUILT_IN["compat"])
            except SettingError:
                self.config.profile(self.choice, BUILT_IN["auto"])

    def plan(
        self,
        endpoint: tuple[str, str],
        params: Mapping[str, str],
        body: bytes,
        header: str | None = None,
        caller: Hashable = None,
    ) -> Plan[Reply | Forward] | None:
        """None means that the request goes to the cluster as it is.

        `header` is the value of `X-Esfusion-Profile`. `caller` stands for the credentials, so that what one
        caller learnt of the cluster is never used for another.
        """
        target, name = endpoint
        if not body and "source" in params:
            body = params["source"].encode()
            params = {key: value for key, value in params.items() if key not in ("source", "source_content_type")}
        if not target and params.get("index"):
            target = quote(params["index"], safe=",*", errors="replace")
        call = Call(self.config, self.facts, caller, target, params, header, self.choice)
        plan = plan_search(call, body) if name == "_search" else plan_multi(call, body)
        return _filter(plan, params["filter_path"]) if plan and params.get("filter_path") else plan


def _filter(plan: Plan[Reply | Forward], paths: str) -> Plan[Reply | Forward]:
    answer = yield from plan
    if isinstance(answer, Reply) and answer.ok:
        return Reply(answer.status, filtered(answer.body, paths))
    return answer

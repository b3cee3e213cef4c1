"""What one visitor may see and search. The cluster decides, by that visitor's own credentials."""

from collections.abc import Mapping
from dataclasses import dataclass

from esfusion.engines.identify import probe_search, reached_an_index
from esfusion.errors import EsfusionError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.normalize import NEEDS, NORMALIZERS
from esfusion.routing import Fuser
from esfusion.routing.call import Call
from esfusion.search.index_info import NothingToSearch
from esfusion.wire import OUR_HEADERS, Json, Plan, Refused, Reply, Request, ask, target_of


@dataclass(frozen=True, slots=True)
class Visitor:
    fuser: Fuser
    headers: Mapping[str, str]

    def setup(self) -> Plan[Json]:
        """Returns the indices and settings to choose from."""
        config = self.fuser.config
        patterns = dict.fromkeys(pattern for rule in config.rules for pattern in rule.patterns)
        offered = [pattern for pattern in patterns if (rule := config.rule_for([pattern])) and rule.adds_a_leg]
        replies = (yield [_probe(pattern) for pattern in offered]) if offered else []
        for reply in replies:
            if reply.status == 401 or reply.status >= 500:
                # The cluster's own words would quote the rule's pattern.
                error = EsfusionError(f"it answers {reply.status}", status=reply.status, kind=reply.cause["type"])
                raise Refused(Reply(reply.status, error.body()))
        indices = [pattern for pattern, reply in zip(offered, replies, strict=True) if reached_an_index(reply)]
        if not indices:
            return {"indices": []}
        own = [name for name, each in config.profiles.items() if each.mode == "own"]
        return {
            "indices": indices,
            # The built-in profiles that are only a method are listed as methods.
            "profiles": [name for name in own if name not in COMBINERS],
            # What must be fitted first comes only with a profile.
            "methods": [name for name in COMBINERS if name != "learned"],
            "normalizers": [name for name in NORMALIZERS if name not in NEEDS],
        }

    def admit(self, index: str) -> Plan[Call]:
        """Checks that the visitor may search an index, and that a rule makes its text searches hybrid.

        The cluster is asked first, so that not even an error tells a stranger about the config.
        """
        if not reached_an_index(reply := (yield from ask(_probe(index)))):
            raise NothingToSearch(reply)
        headers = {name: value for name, value in self.headers.items() if not name.startswith(OUR_HEADERS)}
        call = self.fuser.call(index, headers)
        if not (call.rule and call.rule.adds_a_leg):
            raise EsfusionError(f"no rule with an `embedder` and `text_fields` covers the index [{index}]")
        return call


def _probe(index: str) -> Request:
    return probe_search(target_of(index), {})

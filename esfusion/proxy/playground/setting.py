"""What a visitor may search, which the cluster decides by their credentials, and the setting that they try there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from esfusion import checks
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import TextRule
from esfusion.engines.identify import probe_search, reached_an_index
from esfusion.errors import EsfusionError, SettingError
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.normalize import NEEDS, NORMALIZERS
from esfusion.routing import Fuser
from esfusion.routing.call import Call
from esfusion.routing.plans import Prepared, answered, prepare
from esfusion.search.index_info import NothingToSearch
from esfusion.wire import OUR_HEADERS, Json, Plan, Refused, Reply, Request, ask, target_of

# None of these can name a model, a URL or a file.
_SETTINGS = ("profile", "method", "normalize", "k", "weights", "depth")


@dataclass(frozen=True, slots=True)
class Setting:
    call: Call  # which `Visitor.admit` has let through
    fusion: Json
    profile: Profile
    name: str

    @property
    def rule(self) -> TextRule:
        assert self.call.text_rule
        return self.call.text_rule

    @property
    def fusing(self) -> "Setting":
        """Itself, or `auto` if it leaves text searches to the cluster."""
        return self if self.profile.mode == "own" else setting_of(self.call, {"profile": "auto"})

    def query(self, text: str) -> Json:
        """Returns the query that an application would send."""
        return {"multi_match": {"query": text, "fields": list(self.rule.fields)}}

    def prepare(self, text: str, size: int) -> Plan[Prepared]:
        return prepare(self.call, self._body(text, size) | {"fusion": self.fusion})

    def answer(self, text: str, size: int, **more: Any) -> Plan[Reply]:
        """Returns what the proxy would answer if the index's rule had this setting."""
        # A request that chose the setting itself would get an error where an application gets a degraded answer.
        return answered(replace(self.call, client_choice=self.fusion), self._body(text, size) | more)

    def _body(self, text: str, size: int) -> Json:
        if not has_words(text):
            raise EsfusionError("a query needs a letter or a digit to be searched by its meaning")
        return {"query": self.query(text), "size": size, "_source": False}


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def setting_of(call: Call, fusion: Json) -> Setting:
    """Returns a setting with what the rule's profile says apart from the ranking, such as `dedup_by`."""
    config = call.config
    profile, inherited = config.profile(fusion, BUILT_IN["auto"]), config.inherited_settings(unquote(call.target))
    name = profile.name + (" adjusted" if len(fusion) > 1 and "profile" in fusion else "")
    if profile.mode == "own":
        fusion = fusion | {key: inherited[key] for key in inherited if key not in (*profile.stated, "floor", "rerank")}
    return Setting(call, fusion, config.profile(fusion, BUILT_IN["auto"]), name)


def read_setting(call: Call, given: Any) -> Setting:
    """Reads the page's controls. Unless they choose a profile or a method, they adjust the one that the rule has."""
    fusion = dict(checks.mapping(given, ("fusion",), _SETTINGS))
    if call.config.forward_only:
        raise EsfusionError("the proxy forwards this search unfused, since its config has `forward_only`")
    usual = setting_of(call, {"profile": (call.rule and call.rule.profile) or "auto"})
    if not fusion:
        return usual
    if not fusion.keys() & {"profile", "method"}:
        fusion = (usual.fusion if usual.profile.mode == "own" else {"profile": "auto"}) | fusion
    if (chosen := setting_of(call, fusion)).profile.mode != "own":
        raise SettingError(("fusion", "profile"), f"{chosen.name} has no settings to try, and a column of its own")
    return chosen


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

"""What a visitor has chosen to try: an index, and a way to fuse its text searches."""

from dataclasses import dataclass, replace
from typing import Any

from esfusion import checks
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError, SettingError
from esfusion.routing.call import Call
from esfusion.routing.plans import Prepared, prepare, served
from esfusion.wire import Json, Plan

# None of these can name a model, a URL or a file.
_SETTINGS = ("profile", "method", "normalize", "k", "weights", "depth")


@dataclass(frozen=True, slots=True)
class Setting:
    call: Call  # which `Visitor.admit` has let through
    fusion: Json
    profile: Profile

    @property
    def rule(self) -> TextRule:
        assert self.call.text_rule
        return self.call.text_rule

    @property
    def name(self) -> str:
        return self.profile.name + (", adjusted" if len(self.fusion) > 1 and "profile" in self.fusion else "")

    def as_auto(self) -> "Setting":
        """Returns `auto` on the same vectors, which is where tuning starts."""
        fusion = {"profile": "auto", "vector_field": self.profile.vector_field}
        return Setting(self.call, fusion, self.call.config.profile(fusion, BUILT_IN["auto"]))

    def query(self, text: str) -> Json:
        """Returns the query that an application would send."""
        return {"multi_match": {"query": text, "fields": list(self.rule.fields)}}

    def prepare(self, text: str, size: int) -> Plan[Prepared]:
        return prepare(self.call, self._body(text, size) | {"fusion": self.fusion})

    def lexical(self, text: str, size: int) -> Plan[Json]:
        """Returns what the cluster answers without esfusion."""
        return served(self.call, self._body(text, size), "native")

    def fused(self, text: str, size: int) -> Plan[Json]:
        """Returns, explained, what the proxy would answer if the index's rule had this setting."""
        # A request that chose the setting itself would get an error where an application gets a degraded answer.
        return served(replace(self.call, client_choice=self.fusion), self._body(text, size), {"explain": True})

    def _body(self, text: str, size: int) -> Json:
        if not any(map(str.isalnum, text)):
            raise EsfusionError("a query needs a letter or a digit to be searched by its meaning")
        return {"query": self.query(text), "size": size, "_source": False}


def read_setting(call: Call, given: Any) -> Setting:
    """Reads the page's controls. Unless they choose a profile or a method, they adjust the one that the rule has."""
    fusion = dict(checks.mapping(given, ("fusion",), _SETTINGS))
    if call.config.forward_only:
        raise EsfusionError("the proxy forwards this search unfused, since its config has `forward_only`")
    if not fusion.keys() & {"profile", "method"}:
        usual = call.rule and call.rule.profile
        fusion = {"profile": usual if usual and call.config.profiles[usual].mode == "own" else "auto"} | fusion
    profile = call.config.profile(fusion, BUILT_IN["auto"])
    if profile.mode != "own":
        raise SettingError(("fusion", "profile"), f"{profile.name} has no settings to try, and a column of its own")
    return Setting(call, fusion, profile)

"""What a visitor has chosen to try: an index, and a way to fuse its text searches."""

from dataclasses import dataclass, replace
from typing import Any

from esfusion import checks
from esfusion.config import Profile
from esfusion.config.profile import BUILT_IN
from esfusion.config.settings import TextRule
from esfusion.errors import EsfusionError, SettingError
from esfusion.routing.call import Call
from esfusion.routing.plans import Prepared, answered, prepare
from esfusion.wire import Json, Plan, Reply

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
        return self.profile.name + (" adjusted" if len(self.fusion) > 1 and "profile" in self.fusion else "")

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
    return Setting(call, fusion, call.config.profile(fusion, BUILT_IN["auto"]))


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

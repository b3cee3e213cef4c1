"""Decides whether a request concerns esfusion, and under which profile. `Fuser.plan` is the way in."""

from esfusion.routing.call import Forwarded
from esfusion.routing.fuser import Fuser, search_endpoint

__all__ = ["Forwarded", "Fuser", "search_endpoint"]

"""The search plan, as generators that do no I/O. `Fuser.plan` is the way in."""

from esfusion.search.call import Forward
from esfusion.search.fuser import Fuser, search_endpoint

__all__ = ["Forward", "Fuser", "search_endpoint"]

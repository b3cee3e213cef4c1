"""The search plan, as generators that do no I/O. `Fuser.plan` is the way in."""

from esfusion.search.fuser import Fuser, search_endpoint
from esfusion.search.route import Forward

__all__ = ["Forward", "Fuser", "search_endpoint"]

"""YAML and the `fusion` key into frozen, checked values."""

from esfusion.config.profile import Profile
from esfusion.config.settings import Config

__all__ = ["Config", "Profile"]

"""The cluster's address and credentials, from a URL or the environment. No message shows any part of a secret."""

import base64
import re
from collections.abc import Mapping
from urllib.parse import unquote

from esfusion.config.access import read_upstream
from esfusion.errors import EsfusionError

HOW_TO_LOG_IN = "Set ESFUSION_USER and ESFUSION_PASSWORD, or ESFUSION_API_KEY"


def split_login(urls: str) -> tuple[tuple[str, ...], str | None]:
    """Returns the nodes' URLs without their `user:password@`, and the first of those as an Authorization header."""
    bare, logins = [], []
    for url in re.split(r",\s*(?=https?://)", urls):  # a password may hold a comma
        scheme, _, rest = (url if "://" in url else f"http://{url}").partition("://")
        login, _, address = rest.rpartition("@")
        bare.append(f"{scheme}://{address}")
        if login:
            logins.append(_basic(unquote(login)))
    return read_upstream(bare), next(iter(logins), None)


def authorization_in(environment: Mapping[str, str], prefix: str = "ESFUSION") -> str | None:
    """Returns the Authorization header for the environment's user or API key, if it has one."""
    user, password, key = (environment.get(f"{prefix}_{name}", "").strip() for name in ("USER", "PASSWORD", "API_KEY"))
    if bool(user) != bool(password) or (user and key):
        raise EsfusionError(f"set both {prefix}_USER and {prefix}_PASSWORD, or else only {prefix}_API_KEY")
    if user:
        return _basic(f"{user}:{password}")
    if key and not re.fullmatch(r"[\w+/=-]+", key, re.ASCII):
        raise EsfusionError(f"{prefix}_API_KEY must be the key's `encoded` form")
    return f"ApiKey {key}" if key else None


def cloud_url_in(environment: Mapping[str, str]) -> str | None:
    """Returns the address in an Elastic Cloud id: a name, a colon and `DOMAIN[:PORT]$CLUSTER$...` in Base64."""
    if not (cloud_id := environment.get("ESFUSION_CLOUD_ID", "").strip()):
        return None
    try:
        decoded = base64.b64decode(cloud_id.rpartition(":")[2] + "==").decode("ascii")  # its padding is often lost
    except ValueError:
        decoded = ""
    if not (parts := re.fullmatch(r"([\w.-]+)(?::(\d+))?\$([\w.-]+)(?::(\d+))?(?:\$.*)?", decoded.strip())):
        raise EsfusionError("ESFUSION_CLOUD_ID is not a deployment's Cloud ID. Copy all of it, or give --url")
    domain, shared_port, cluster, own_port = parts.groups()
    return f"https://{cluster}.{domain}:{own_port or shared_port or 443}"


def _basic(login: str) -> str:
    return "Basic " + base64.b64encode(login.encode(errors="surrogateescape")).decode()

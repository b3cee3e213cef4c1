"""How the proxy reaches the cluster, and callers the proxy: addresses, logins and TLS. No message shows a secret."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from esfusion import checks
from esfusion.errors import EsfusionError, SettingError

if TYPE_CHECKING:
    from ssl import SSLContext

_SHORTEST_PASSWORD = 12  # nothing slows down a guesser
HOW_TO_LOG_IN = "Set ESFUSION_USER and ESFUSION_PASSWORD, or ESFUSION_API_KEY"


@dataclass(frozen=True, slots=True)
class UpstreamTls:
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    verify: bool = True

    def context(self) -> "SSLContext":
        import ssl

        with _reading(("upstream_tls", "ca"), self.ca):
            context = ssl.create_default_context(cafile=self.ca)
        # From Python 3.13 this would refuse the CA that Elasticsearch makes for itself, which has no key usage.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not self.verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if self.cert:
            _present(context, "upstream_tls", self.cert, self.key)
        return context


@dataclass(frozen=True, slots=True)
class Tls:
    cert: Path
    key: Path | None = None
    client_ca: Path | None = None

    def context(self) -> "SSLContext":
        import ssl

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _present(context, "tls", self.cert, self.key)
        if self.client_ca:
            with _reading(("tls", "client_ca"), self.client_ca):
                context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
            # A resumed session would skip the check against a CA that a reload has replaced.
            context.num_tickets, context.options = 0, context.options | ssl.OP_NO_TICKET
        return context


@dataclass(frozen=True, slots=True)
class SigV4:
    region: str
    service: str = "es"


def _present(context: "SSLContext", section: str, cert: Path, key: Path | None) -> None:
    with _reading((section, "cert"), f"{cert} with the key in {key or cert}"):
        context.load_cert_chain(cert, key, password="")  # or OpenSSL would ask at the terminal


@contextmanager
def _reading(path: checks.Path, what: object) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
        raise SettingError(path, f"cannot use {what}: {cause}. It takes PEM files without a passphrase") from error


def read_upstream(given: Any) -> tuple[str, ...]:
    """Reads a URL, several with commas between them, or a list of those."""
    listed = given if isinstance(given, list) and given else [given]
    parts = [part for each in listed for part in (each.split(",") if isinstance(each, str) else [each])]
    example, about_logins = "http://127.0.0.1:9200", "the proxy sends each caller's own"
    urls = (checks.url(part and str(part).strip(), ("upstream",), example, about_logins) for part in parts)
    return tuple(dict.fromkeys(url.rstrip("/") for url in urls))


def _files(stated: Mapping[str, Any], section: str, folder: Path) -> dict[str, Any]:
    if "key" in stated and "cert" not in stated:
        raise SettingError((section, "key"), "needs a `cert` to go with it")
    for name, value in stated.items():
        if not isinstance(value, str) or not value or "-----BEGIN" in value:  # not shown, since it may be the key
            raise SettingError((section, name), "must be the path of a PEM file")
    return {name: (folder / value).absolute() for name, value in stated.items()}


def read_upstream_tls(given: Any, folder: Path) -> UpstreamTls:
    stated = dict(checks.mapping(given, ("upstream_tls",), ("ca", "cert", "key", "verify")))
    verify = checks.flag(stated.pop("verify", True), ("upstream_tls", "verify"))
    return UpstreamTls(**_files(stated, "upstream_tls", folder), verify=verify)


def read_tls(given: Any, folder: Path) -> Tls:
    stated = checks.mapping(given, ("tls",), ("cert", "key", "client_ca"))
    if "cert" not in stated:
        raise SettingError(("tls",), "needs a `cert`")
    return Tls(**_files(stated, "tls", folder))


def read_users(given: Any) -> dict[str, str]:
    """Reads `users`. An error shows no value, since any may be a password."""
    if not isinstance(given, Mapping) or not given:
        raise SettingError(("users",), "must be an object of names and passwords, with at least one")
    for name, password in given.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w.@-]+", name):
            raise SettingError(("users",), "a name may have only letters, digits, '_', '.', '@' and '-'")
        if not isinstance(password, str) or len(password.strip()) < _SHORTEST_PASSWORD:
            raise SettingError(("users", name), f"must be text of at least {_SHORTEST_PASSWORD} characters")
    return {name: password.strip() for name, password in given.items()}  # one from a file ends in a line break


def read_sigv4(given: Any) -> SigV4:
    stated = checks.mapping(given, ("sigv4",), ("region", "service"))
    if not re.fullmatch(r"[a-z0-9-]+", region := checks.text(stated.get("region"), ("sigv4", "region"))):
        raise SettingError(("sigv4", "region"), "must be a region's name, such as eu-west-1")
    return SigV4(region, checks.one_of(stated.get("service", "es"), ("sigv4", "service"), ("es", "aoss")))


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

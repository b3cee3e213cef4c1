"""The playground's URLs: the page's files, and the two calls that it makes."""

from importlib.resources import files

from esfusion.config import Config
from esfusion.errors import EsfusionError
from esfusion.proxy.driver import Driver
from esfusion.proxy.exchange import Exchange
from esfusion.proxy.playground.rankings import rankings
from esfusion.proxy.playground.visitor import Visitor
from esfusion.routing import Fuser
from esfusion.wire import Json, Plan, Refused, Reply, loads

PATH = "/_esfusion/ui"
MAX_BYTES = 2**16
_FILES = {PATH: "page.html"} | {f"{PATH}/{name}": name for name in ("page.css", "page.js", "columns.js", "marks.js")}
_TYPES = {"html": b"text/html", "css": b"text/css", "js": b"text/javascript"}
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


def is_on(config: Config) -> bool:
    return config.on_loopback if config.playground is None else config.playground


async def playground(exchange: Exchange, fuser: Fuser, driver: Driver) -> None:
    if not is_on(fuser.config):
        reason = "the playground is off; `playground: true` in the proxy's config turns it on"
        raise EsfusionError(reason, status=404, kind="resource_not_found_exception")
    route, visitor = (exchange.method, exchange.path), Visitor(fuser, exchange.headers)
    if exchange.method == "GET" and (name := _FILES.get(exchange.path)):
        await exchange.start(200, [*_HEADERS, (b"content-type", _TYPES[name.partition(".")[2]] + b"; charset=utf-8")])
        return await exchange.write((files(__package__) / name).read_bytes(), more=False)
    if route == ("GET", f"{PATH}/"):
        return await exchange.reply(Reply(308, ""), [(b"location", b"../ui")])
    if route == ("GET", f"{PATH}/setup"):
        plan = visitor.setup()
    elif route == ("POST", f"{PATH}/search"):
        exchange.require_json()
        proxy = exchange.headers.get("origin") or f"{exchange.scheme}://{exchange.headers.get('host')}"
        plan = rankings(visitor, await _body(exchange), proxy)
    else:
        raise EsfusionError("the playground has no such route", status=404, kind="resource_not_found_exception")
    # The page is the proxy's own, and a cluster with CORS rules would refuse it as a stranger.
    exchange.passed_on = [pair for pair in exchange.passed_on if pair[0] != "origin"]
    reply = await driver.run(_answered(plan))
    return await exchange.reply(reply, [*_HEADERS, *driver.challenges])


async def _body(exchange: Exchange) -> object:
    data, whole = await exchange.hold(MAX_BYTES)
    if not whole:
        raise EsfusionError(f"a playground search may be at most {MAX_BYTES // 2**10} KiB", status=413)
    try:
        return loads(data)
    except (ValueError, RecursionError) as error:
        raise EsfusionError(f"the request body is not valid JSON: {error}") from None


def _answered(plan: Plan[Json]) -> Plan[Reply]:
    try:
        return Reply(200, (yield from plan))
    except Refused as refusal:
        status, cause = refusal.reply.status, refusal.reply.cause
        reason = (
            f"the cluster wants a user name and a password: {cause['reason']}" if status == 401 else cause["reason"]
        )
        return Reply(status, EsfusionError(reason, status=status, kind=cause["type"]).body())

"""The playground's URLs: the page's files, and the calls that it makes."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from esfusion.config import Config
from esfusion.engines.mappings import index_names
from esfusion.errors import EsfusionError
from esfusion.proxy.driver import Driver
from esfusion.proxy.exchange import Exchange
from esfusion.proxy.playground import files, forms, judging, snippets
from esfusion.proxy.playground.apart import run_apart
from esfusion.proxy.playground.forms import MOST_BYTES, read_form
from esfusion.proxy.playground.rankings import columns
from esfusion.proxy.playground.setting import Visitor, read_setting
from esfusion.routing import Fuser
from esfusion.routing.call import Call
from esfusion.wire import Json, Refused, Reply

# A worker imports or exports for one visitor at a time.
_SLOW_WORK = asyncio.Lock()
PATH = "/_esfusion/ui"
_PAGE = resources.files(__package__) / "page"
_FILES = {PATH if file.name == "page.html" else f"{PATH}/{file.name}": file.name for file in _PAGE.iterdir()}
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


@dataclass(frozen=True, slots=True)
class PageCall:
    """A call from a visitor who may search its index."""

    call: Call
    driver: Driver
    proxy: str  # its URL, as the visitor knows it

    @property
    def seconds(self) -> float:
        return self.call.config.timeouts.search


async def _search(request: PageCall, form: forms.Search) -> Json:
    setting, text = read_setting(request.call, form.fusion), " ".join(form.query.split())
    answer = await request.driver.run(columns(setting, text, form.native))
    return answer | {"index": form.index, "snippets": snippets.snippets(request.proxy, setting, text)}


async def _pool(request: PageCall, form: forms.Pool) -> Json:
    answer = await request.driver.run(judging.pool(read_setting(request.call, form.fusion), form.query, form.top))
    return answer | {"index": form.index}


async def _verdict(request: PageCall, form: forms.JudgmentsForm) -> Json:
    rankings = await request.driver.run(judging.contenders(read_setting(request.call, form.fusion)))
    return await asyncio.to_thread(judging.verdict, rankings, form)


async def _commands(request: PageCall, form: forms.Judging) -> Json:
    rankings = await request.driver.run(judging.contenders(read_setting(request.call, form.fusion)))
    return {"steps": snippets.commands(request.call, rankings, form.top)}


async def _import(request: PageCall, form: forms.Upload) -> Json:
    async with _SLOW_WORK:
        with tempfile.TemporaryDirectory(prefix="esfusion-") as folder:
            read = await run_apart(request.seconds, files.read_upload, Path(folder), form.name, form.data)
    return read | {"indices": await request.driver.run(index_names(request.call.target, {}))}


async def _workbook(request: PageCall, form: forms.Export) -> Json:
    async with _SLOW_WORK:
        return {"data": await run_apart(request.seconds, files.workbook, form.judgments)}


CALLS: dict[str, tuple[type[forms.Form], Callable[[PageCall, Any], Awaitable[Json]]]] = {
    "search": (forms.Search, _search),
    "pool": (forms.Pool, _pool),
    "verdict": (forms.JudgmentsForm, _verdict),
    "commands": (forms.Judging, _commands),
    "import": (forms.Upload, _import),
    "workbook": (forms.Export, _workbook),
}


def is_on(config: Config) -> bool:
    return config.on_loopback if config.playground is None else config.playground


async def playground(exchange: Exchange, fuser: Fuser, driver: Driver) -> None:
    if not is_on(fuser.config):
        reason = "the playground is off; `playground: true` in the proxy's config turns it on"
        raise EsfusionError(reason, status=404, kind="resource_not_found_exception")
    if exchange.method == "GET" and (name := _FILES.get(exchange.path)):
        await exchange.start(200, [*_HEADERS, (b"content-type", _TYPES[name.partition(".")[2]] + b"; charset=utf-8")])
        return await exchange.write((_PAGE / name).read_bytes(), more=False)
    if (exchange.method, exchange.path) == ("GET", f"{PATH}/"):
        return await exchange.reply(Reply(308, ""), [(b"location", b"../ui")])
    # The page is the proxy's own, and a cluster with CORS rules would refuse it as a stranger.
    exchange.passed_on = [pair for pair in exchange.passed_on if pair[0] != "origin"]
    try:
        reply = Reply(200, await _answer(exchange, Visitor(fuser, exchange.headers), driver))
    except Refused as refusal:
        reply = _in_our_words(refusal.reply)
    return await exchange.reply(reply, [*_HEADERS, *driver.challenges])


async def _answer(exchange: Exchange, visitor: Visitor, driver: Driver) -> Json:
    """Answers one of the page's calls. All but `setup` name an index, which the visitor must be allowed to search."""
    name = exchange.path.removeprefix(f"{PATH}/")
    if (exchange.method, name) == ("GET", "setup"):
        return await driver.run(visitor.setup())
    if exchange.method != "POST" or name not in CALLS:
        raise EsfusionError("the playground has no such route", status=404, kind="resource_not_found_exception")
    exchange.require_json()
    data, whole = await exchange.hold(MOST_BYTES)
    if not whole:
        raise EsfusionError(f"the playground takes at most {MOST_BYTES // 2**20} MiB at once", status=413)
    kind, answer = CALLS[name]
    form = read_form(data, kind)
    call = await driver.run(visitor.admit(form.index))
    proxy = exchange.headers.get("origin") or f"{exchange.scheme}://{exchange.headers.get('host')}"
    return await answer(PageCall(call, driver, proxy), form)


def _in_our_words(refusal: Reply) -> Reply:
    status, cause = refusal.status, refusal.cause
    reason = f"the cluster wants a user name and a password: {cause['reason']}" if status == 401 else cause["reason"]
    return Reply(status, EsfusionError(reason, status=status, kind=cause["type"]).body())

"""Answers the calls that the page makes about one index."""

import asyncio
import importlib
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from esfusion.proxy.driver import Driver
from esfusion.proxy.playground import files, forms, snippets
from esfusion.proxy.playground.apart import run_apart
from esfusion.proxy.playground.columns import columns, pool
from esfusion.proxy.playground.setting import read_setting
from esfusion.routing.call import Call
from esfusion.wire import Json

# A worker tunes, imports or exports for one visitor at a time.
_SLOW_WORK = asyncio.Lock()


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
    answer = await request.driver.run(pool(read_setting(request.call, form.fusion), form.query, form.top))
    return answer | {"index": form.index}


async def _verdict(request: PageCall, form: forms.JudgmentsForm) -> Json:
    module = await _imported("verdict")
    verdict: Json = await asyncio.to_thread(module.verdict, form)
    return verdict


async def _tune(request: PageCall, form: forms.JudgmentsForm) -> Json:
    tuned = await _imported("tuned")
    queries = form.queries[: tuned.MOST_QUERIES]
    inherited = request.call.config.inherited_settings(unquote(request.call.target))
    async with _SLOW_WORK:
        recordings = await request.driver.run(tuned.record(request.call, queries))
        settings, verdict = await run_apart(request.seconds, tuned.fit, recordings, queries, form.top, inherited)
    if len(queries) < len(form.queries):
        verdict += f" That is from the first {len(queries)} queries, and esfusion tune takes them all."
    return {"verdict": verdict, "steps": snippets.steps_to_serve(request.call, settings, "tuned")}


async def _commands(request: PageCall, form: forms.Commands) -> Json:
    return {"steps": snippets.commands(request.call, form.top)}


async def _import(request: PageCall, form: forms.Upload) -> Json:
    async with _SLOW_WORK:
        with tempfile.TemporaryDirectory(prefix="esfusion-") as folder:
            return await run_apart(request.seconds, files.read_upload, Path(folder), form.name, form.data)


async def _workbook(request: PageCall, form: forms.Export) -> Json:
    async with _SLOW_WORK:
        return {"data": await run_apart(request.seconds, files.workbook, form.judgments)}


async def _imported(name: str) -> Any:
    """Imports a module that needs SciPy, which is optional and too slow to load on the event loop."""
    return await asyncio.to_thread(importlib.import_module, f"{__package__}.{name}")


CALLS: dict[str, tuple[type[forms.Form], Callable[[PageCall, Any], Awaitable[Json]]]] = {
    "search": (forms.Search, _search),
    "pool": (forms.Pool, _pool),
    "verdict": (forms.JudgmentsForm, _verdict),
    "tune": (forms.JudgmentsForm, _tune),
    "commands": (forms.Commands, _commands),
    "import": (forms.Upload, _import),
    "workbook": (forms.Export, _workbook),
}

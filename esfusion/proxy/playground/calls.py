"""Answers the calls that the page makes about one index."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from esfusion.engines.mappings import index_names
from esfusion.proxy.driver import Driver
from esfusion.proxy.playground import files, forms, judging, snippets
from esfusion.proxy.playground.apart import run_apart
from esfusion.proxy.playground.columns import columns
from esfusion.proxy.playground.setting import read_setting
from esfusion.routing.call import Call
from esfusion.wire import Json

# A worker imports or exports for one visitor at a time.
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

"""Fetches conda-forge packages and Maven archives by name, checks them and shows the progress."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from esfusion.errors import EsfusionError, needs_extra
from esfusion.local.install import Archive

with needs_extra("engine"):
    import rattler
    from jgo.maven import MavenContext, PythonResolver
    from rattler.install import InstallerReporter


def fetch_packages(specs: Sequence[str], prefix: Path, cache: Path) -> None:
    """Installs packages and all they need in `prefix`. rattler checks each against the channel's SHA-256."""

    async def fetch() -> None:
        gateway, machine = rattler.Gateway(cache_dir=cache / "index"), rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, gateway=gateway, virtual_packages=machine)
        sizes = {record.name.normalized: record.size or 0 for record in records}
        with _progress(label, sum(sizes.values())) as advance:
            reporter = _Reporter(sizes, advance)  # type: ignore[abstract]  # rattler's defaults are empty
            await rattler.install(records, prefix, cache / "packages", reporter=reporter)

    # Interrupted downloads, which rattler neither uses nor removes. The caller holds the cache's lock.
    for partial in (cache / "packages").glob(".*/"):
        shutil.rmtree(partial, ignore_errors=True)
    label = ", ".join(specs)
    with _downloading(f"{label} from conda-forge"):
        asyncio.run(fetch())


def fetch_archive(archive: Archive, folder: Path) -> Path:
    """Downloads an archive into `folder`, which must be new: jgo takes a cut-off file for a whole one."""
    group, artifact, version = archive.coordinates.split(":")
    maven = MavenContext(PythonResolver(progress_callback=_progress), repo_cache=folder, timeout=60)
    with _downloading(f"{archive.coordinates} from Maven Central"):
        path = Path(maven.project(group, artifact).at_version(version).artifact(packaging="zip").resolve())
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != archive.sha256:
        problem = f"failed its checksum and was not installed: expected SHA-256 {archive.sha256}, got {found}"
        raise EsfusionError(f"{archive.coordinates} {problem}. Try again, and check any proxy or mirror on the way")
    return path


@contextmanager
def _downloading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Neither library's errors share a narrower base.
        fix = "Check the network and free disk space, then try again"
        raise EsfusionError(f"could not download {what}: {error}\n{fix}") from error


@contextmanager
def _progress(label: str, size: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts bytes: a bar on a terminal, one plain line elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.out(f"Fetching {label} ({size / 1e6:.0f} MB)", highlight=False)
    columns = ("{task.description}", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, disable=not console.is_terminal)
    task = bar.add_task(label, total=size)
    with bar:
        yield lambda count: bar.advance(task, count)


class _Reporter(InstallerReporter):
    """Adds up the bytes of rattler's parallel downloads. A package in the cache counts in full."""

    def __init__(self, sizes: dict[str, int], advance: Callable[[int], None]) -> None:
        self.names = list(sizes)
        self.sizes = list(sizes.values())
        self.counted = [0] * len(sizes)
        self.advance = advance

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return self.names.index(package_name)

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self.advance(progress - self.counted[download_idx])
        self.counted[download_idx] = progress

    def on_populate_cache_complete(self, cache_entry: int) -> None:
        self.on_download_progress(cache_entry, self.sizes[cache_entry], None)

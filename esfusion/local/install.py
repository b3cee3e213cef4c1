"""Builds an engine's install in the cache, once. A folder gets its final name only when it is whole."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

from esfusion.errors import EsfusionError, needs_extra
from esfusion.local.recipes import Distribution

# They have no part in search. They take time to load, and the first is most of the engine's size.
_UNUSED_MODULES = ("ingest-geoip", "ingest-user-agent", "opensearch-dashboards", "repository-url", "systemd")


def cache_folder() -> Path:
    with needs_extra("engine"):
        import platformdirs

    return Path(os.environ.get("ESFUSION_CACHE_DIR") or platformdirs.user_cache_dir("esfusion")).expanduser().absolute()


def install(recipe: Distribution) -> Path:
    """The folder that holds this engine, fetched first if the cache lacks it."""
    with needs_extra("engine"):
        import filelock

    engines = cache_folder() / "engines"
    target = engines / f"{recipe.product.lower()}-{recipe.version}"
    try:
        if target.exists():
            return target
        engines.mkdir(parents=True, exist_ok=True)
        # One lock for all engines, as they share downloads.
        lock = filelock.FileLock(engines / "lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            print("Waiting for another process that is installing an engine", file=sys.stderr)
            held = lock.acquire()
        with held:
            if not target.exists():
                _build(recipe, engines / "partial", engines / "downloads", target)
    except OSError as error:
        fix = "Set ESFUSION_CACHE_DIR to a writable folder with 2 GB free"
        raise EsfusionError(f"could not install {recipe.title} in {engines}: {error}. {fix}") from error
    return target


def _build(recipe: Distribution, scratch: Path, downloads: Path, target: Path) -> None:
    from esfusion.local import download  # Slow to import, and a warm start does without it.

    shutil.rmtree(scratch, ignore_errors=True)  # Left by a process that was killed.
    prefix, built = scratch / "prefix", scratch / "built"
    home = built / "home"
    built.mkdir(parents=True)
    try:
        archives = [download.fetch_archive(archive, scratch / "maven") for archive in recipe.archives]
        download.fetch_packages(recipe.packages, prefix, downloads)
        (prefix / "lib").rename(built / "lib")  # The JDK, and the libraries it finds by relative paths.
        shutil.rmtree(built / "lib/jvm/jmods", ignore_errors=True)
        if recipe.is_opensearch:
            (prefix / "libexec/opensearch").rename(home)
            for module in _UNUSED_MODULES:
                shutil.rmtree(home / "modules" / module)
            for archive in archives:
                _unzip(archive, home / "plugins" / archive.stem)
        else:
            _unzip(archives[0], scratch)
            (scratch / target.name).rename(home)
        _make_readable(built)
        built.rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _unzip(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            path = zipped.extract(member, folder)
            if member.external_attr >> 16 & 0o100:  # zipfile drops the executable bit.
                os.chmod(path, 0o755)


def _make_readable(folder: Path) -> None:
    """Whatever the umask, `nobody` may read these files through a hard link, and may not change them."""
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)

"""What each engine's install is made of, and building it in the cache. A folder is named only when it is whole."""

import os
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

from esfusion.errors import EsfusionError, needs_extra

# They have no part in search. They take time to load, and the first is most of the engine's size.
_UNUSED_MODULES = ("ingest-geoip", "ingest-user-agent", "opensearch-dashboards", "repository-url", "systemd")


@dataclass(frozen=True)
class Archive:
    """A zip file on Maven Central."""

    coordinates: str
    sha256: str


@dataclass(frozen=True)
class Distribution:
    """An engine. Its install holds the engine in `home/` and the JDK in `lib/jvm/`."""

    product: str
    version: str
    packages: tuple[str, ...]  # From conda-forge.
    archives: tuple[Archive, ...]  # OpenSearch's plugins, or Elasticsearch itself.
    jvm_options: tuple[str, ...] = ()

    @property
    def is_opensearch(self) -> bool:
        return self.product == "OpenSearch"

    @property
    def title(self) -> str:
        return f"{self.product} {self.version}"

    def launch(self, install: Path, work: Path) -> tuple[list[str], dict[str, str]]:
        """The command and its whole environment. The engine writes only under `work`."""
        home, jdk = install / "home", install / "lib/jvm"
        # The caller's JAVA_TOOL_OPTIONS, ES_PATH_CONF and the like are meant for some other program.
        environment = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
        if not self.is_opensearch:
            return [str(home / "bin/elasticsearch")], {
                **environment,
                "ES_JAVA_HOME": str(jdk),
                "ES_PATH_CONF": str(work / "config"),
                "ES_TMPDIR": str(work / "tmp"),
                "ES_JAVA_OPTS": " ".join(self.jvm_options),
                "CLI_JAVA_OPTS": "-XX:-UsePerfData -XX:TieredStopAtLevel=1",
            }
        # bin/opensearch would start five other JVMs, one after another, to arrive at this command.
        return [
            str(jdk / "bin/java"),
            *(option.format(home=home) for option in self.jvm_options),
            f"-Djava.io.tmpdir={work / 'tmp'}",
            f"-Dopensearch.path.home={home}",
            f"-Dopensearch.path.conf={work / 'config'}",
            "-Dopensearch.distribution.type=tar",
            "-cp",
            str(home / "lib/*"),
            "org.opensearch.bootstrap.OpenSearch",
        ], environment


_JVM = (
    "-Xms1g",
    "-Xmx1g",
    # These shorten the start and leave compiled code as it is. The jars were checksummed.
    "-XX:-AlwaysPreTouch",
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    # It would leave a folder in the system's temporary directory.
    "-XX:-UsePerfData",
)

# What OpenSearch's jvm.options and its launcher set, less the GC log and heap dumps.
_OPENSEARCH_JVM = (
    *_JVM,
    "-Xss1m",
    "-XX:+UseG1GC",
    "-XX:G1HeapRegionSize=4m",
    "-XX:G1ReservePercent=25",
    "-XX:InitiatingHeapOccupancyPercent=30",
    "-XX:MaxDirectMemorySize=512m",
    "-XX:-OmitStackTraceInFastThrow",
    "--add-modules=jdk.incubator.vector",
    "-Djava.awt.headless=true",
    "-Djna.nosys=true",
    "-Dio.netty.noUnsafe=true",
    "-Dio.netty.noKeySetOptimization=true",
    "-Dio.netty.recycler.maxCapacityPerThread=0",
    "-Dio.netty.allocator.numDirectArenas=0",
    "-Dlog4j.shutdownHookEnabled=false",
    "-Dlog4j2.disable.jmx=true",
)

ENGINES = {
    "opensearch": Distribution(
        "OpenSearch",
        "2.19.1",
        packages=("opensearch==2.19.1", "openjdk=21"),
        archives=(
            Archive(
                "org.opensearch.plugin:opensearch-knn:2.19.1.0",
                "eab8c9818865bc035212eab5068cdacae164baa09d4c152f49b736d6f6b0e85c",
            ),
            Archive(
                "org.opensearch.plugin:neural-search:2.19.1.0",
                "b17ca1d774692902c58cbae102bf463970740c31d81446866e8eabd336e285aa",
            ),
        ),
        jvm_options=(
            *_OPENSEARCH_JVM,
            "-Djava.locale.providers=SPI,COMPAT",
            "-Djava.security.manager=allow",
            "-Djava.util.concurrent.ForkJoinPool.common.threadFactory="
            "org.opensearch.secure_sm.SecuredForkJoinWorkerThreadFactory",
        ),
    ),
    "opensearch-3": Distribution(
        "OpenSearch",
        "3.5.0",
        packages=("opensearch==3.5.0", "openjdk=25"),
        archives=(
            Archive(
                "org.opensearch.plugin:opensearch-knn:3.5.0.0",
                "99fdf3ac9ef95974e276298b83a58532bf21ba13bd5fd96a4b59465b7e613309",
            ),
        ),
        jvm_options=(
            *_OPENSEARCH_JVM,
            "-XX:+UseCompactObjectHeaders",
            "-javaagent:{home}/agent/opensearch-agent.jar",
            "--add-opens=java.base/java.nio=ALL-UNNAMED",
            "-Djava.locale.providers=SPI,CLDR",
            "-Dorg.apache.lucene.store.MMapDirectory.sharedArenaMaxPermits=1",
        ),
    ),
    "elasticsearch": Distribution(
        "Elasticsearch",
        "8.19.21",
        packages=("openjdk=21",),
        archives=(
            Archive(
                "org.elasticsearch.distribution.integ-test-zip:elasticsearch:8.19.21",
                "215d5f3dbf0609a149f6218a9e47b6ae2df34ebbff3c5754e35f15a5e5393c8a",
            ),
        ),
        jvm_options=_JVM,
    ),
}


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

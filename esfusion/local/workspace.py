"""Lays out the folder that one engine runs in. The engines refuse to run as root, so root's is `nobody`'s."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from esfusion.errors import EsfusionError


@dataclass(frozen=True)
class Workspace:
    install: Path
    work: Path  # Holds config/, logs/ and tmp/.
    data: Path
    account: dict[str, Any]  # `Popen`'s arguments for the user who runs the engine.


def prepare(folder: Path, install: Path, data: Path | None, files: Mapping[str, bytes] | None = None) -> Workspace:
    """Fills `folder`, which is new and private. `data` is where to keep the indices, if anywhere."""
    work = folder / "work"
    shutil.copytree(install / "home/config", work / "config")
    for name, content in (files or {}).items():
        (work / "config" / name).write_bytes(content)
    for name in ("logs", "tmp", "data"):
        (work / name).mkdir()
    if os.geteuid() != 0:
        return Workspace(install, work, data or work / "data", {})

    import pwd  # Not on Windows, where `demo --url` still imports this module.

    nobody = pwd.getpwnam("nobody")
    account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    # Root's cache is usually behind a private home. Hard links lead past it and change no permission.
    shutil.copytree(install, folder / "install", symlinks=True, copy_function=_link_or_copy)
    for path in (*work.rglob("*"), work):
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    os.chown(folder, -1, nobody.pw_gid)
    folder.chmod(0o750)
    _require_access(account, work, "Set TMPDIR to a folder that every user can enter")
    if data:
        fix = "Keep the data in a new folder, under one that every user can enter"
        _create_for(account, data, fix)
        _require_access(account, data, fix)
    return Workspace(folder / "install", work, data or work / "data", account)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copy2(source, target)


def _create_for(account: dict[str, Any], folder: Path, fix: str) -> None:
    """Creates `folder` for the account. Folders that exist keep their owner and mode."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    if missing:
        _require_access(account, missing[-1].parent, fix, "-x")
        for path in reversed(missing):
            path.mkdir()
            path.chmod(0o755)
        os.chown(folder, account["user"], account["group"], follow_symlinks=False)


def _require_access(account: dict[str, Any], folder: Path, fix: str, test: str = "-w") -> None:
    if subprocess.run(["test", test, folder], **account).returncode:
        raise EsfusionError(f"as root, the engine runs as the user nobody, who cannot use {folder}. {fix}")

"""Writes files so that a failure leaves the old one whole."""

import os
import stat
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from esfusion.errors import EsfusionError


def write_atomically(path: Path, data: bytes | Iterable[bytes], like: Path | None = None) -> None:
    """Replaces a file in one step. It keeps its owner and mode, and a new one takes the mode of `like`."""
    path = path.resolve()  # a link stays a link
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".esfusion-") as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                file.writelines([data] if isinstance(data, bytes) else data)
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                before = path.stat()
                with suppress(PermissionError, AttributeError):  # only root can give a file away; Windows has no owners
                    os.chown(draft, -1, before.st_gid)
                    os.chown(draft, before.st_uid, -1)
                draft.chmod(before.st_mode)
            elif like:
                draft.chmod(like.stat().st_mode | stat.S_IWUSR)
            draft.replace(path)
    except OSError as error:
        raise EsfusionError(f"cannot write {path}: {error.strerror}") from error

"""How the project reads and writes small things on disk."""

import hashlib
import os
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from cl_lightning.utils.errors import InputError, blame

LOCK_PATIENCE = 3  # in seconds. The loader processes of a killed run hold its lock a little longer.


def cache_folder() -> Path:
    """Return the folder for features and downloaded data sets: `$CL_LIGHTNING_CACHE`, or the user's cache."""
    return Path(os.environ.get("CL_LIGHTNING_CACHE") or platformdirs.user_cache_dir("cl-lightning"))


def read_text(path: Path) -> str:
    """Read a file that a user wrote, without blanks at its lines' ends. UTF-16 is known by its byte-order mark."""
    with blame(f"cannot read {path} as UTF-8 text", OSError, UnicodeDecodeError):
        content = path.read_bytes()
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    return "\n".join(line.rstrip() for line in re.split(r"\r\n?|\n", text))


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling of `path` to write to, which takes its place only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)  # what a killed process left
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_format(path: Path, found: object, newest: int) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if found not in range(1, newest + 1):
        raise InputError(
            f"{path} has format version {found!r}, and this release reads up to {newest}. "
            "If a later cl-lightning wrote it, upgrade."
        )


@contextmanager
def claiming(folder: Path, flag: str) -> Iterator[None]:
    """Keep other processes from writing to a folder. If it is made for that and stays empty, it is removed again."""
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    lock = FileLock(folder / ".lock", timeout=LOCK_PATIENCE)
    with blame(f"cannot write to {folder}", OSError):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another run is using {folder}. Wait for it, or pass another {flag}.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if made and [path.name for path in folder.iterdir()] == [".lock"]:
                (folder / ".lock").unlink()
                for path in made:
                    path.rmdir()
        lock.release()

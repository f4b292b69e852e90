"""How the project reads and writes small things on disk."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from cl_lightning.errors import InputError, blame


def cache_folder() -> Path:
    """Return the folder for features and downloaded data sets: `$CL_LIGHTNING_CACHE`, or the user's cache."""
    return Path(os.environ.get("CL_LIGHTNING_CACHE") or platformdirs.user_cache_dir("cl-lightning"))


def read_text(path: Path) -> str:
    """Read a UTF-8 file that a user wrote, with or without a byte-order mark."""
    with blame(f"cannot read {path} as UTF-8 text", OSError, UnicodeDecodeError):
        return path.read_text(encoding="utf-8-sig")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling of `path` to write to, which takes its place only once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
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

"""The feature cache."""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from cl_lightning.utils.errors import blame
from cl_lightning.utils.files import cache_folder, replacing

FORMAT_VERSION = 2  # also counts changes to decoding, which change the features
WRITE_EVERY_SECONDS = 2.0  # each write waits for the disk, and a GPU makes dozens of batches a second
KEYS_AT_ONCE = 500
# By row, so that a damaged index cannot pair one image's key with another's vector.
SELECT = "SELECT CAST(key AS BLOB), CAST(crc AS INTEGER), CAST(data AS BLOB) FROM vectors WHERE rowid IN ({})"
INSERT = "INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)"
CREATE = "CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, crc INTEGER, data BLOB)"
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
Row = tuple[bytes, int, bytes]


def _whole(rows: Iterable[Row]) -> list[Row]:
    return [(key, crc, data) for key, crc, data in rows if data and zlib.crc32(data) == crc]


def _salvage(damaged: Path, fresh: Path) -> None:
    """Copy the rows that can still be read, so that a bad page does not cost hours of encoding."""
    with closing(sqlite3.connect(damaged)) as old, closing(sqlite3.connect(fresh)) as new, new:
        new.execute(CREATE)
        old.execute("PRAGMA writable_schema = ON")  # which lets it read a file that was cut short
        numbers = set[int]()
        for source in ("vectors", "vectors NOT INDEXED"):
            for order in ("ASC", "DESC"):
                with suppress(sqlite3.DatabaseError, UnicodeDecodeError):
                    column = "rowid" if "NOT" in source else "key"
                    numbers.update(n for (n,) in old.execute(f"SELECT rowid FROM {source} ORDER BY {column} {order}"))
        for number in numbers:
            with suppress(sqlite3.DatabaseError):
                new.executemany(INSERT, _whole(old.execute(SELECT.format("?"), [number])))


class FeatureCache:
    """Vectors by the hash of their input, in one SQLite file for each encoder and output.

    Each write is a transaction, so an interrupted run keeps what it encoded and several runs can share the file.
    """

    def __init__(self, *identity: str, dtype: str = "<f4") -> None:
        self.dtype, self.patience = np.dtype(dtype), 600.0  # in seconds, while another run writes
        name = hashlib.sha256("\0".join(identity).encode()).hexdigest()[:32]
        self.path = cache_folder() / f"features-v{FORMAT_VERSION}" / f"{name}.sqlite"
        self._pending: list[Row] = []

    @property
    def _lock(self) -> FileLock:
        """No run writes while another salvages. A run may take it twice, so there is one for each file."""
        return FileLock(self.path.with_suffix(".lock"), is_singleton=True)

    def _transact(self, work: Callable[[sqlite3.Connection], Any]) -> Any:
        def attempt() -> Any:
            with closing(sqlite3.connect(self.path, timeout=self.patience)) as database, database:
                database.execute(CREATE)
                return work(database)

        with blame(f"cannot use the feature cache {self.path}, which is safe to delete", OSError, sqlite3.Error):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                return attempt()
            except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # SQLite's message may quote the damage
                if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) % 256 not in DAMAGE:
                    raise
            with self._lock, replacing(self.path) as fresh:
                _salvage(self.path, fresh)
            return attempt()

    def _select(self, rows: str, keys: Sequence[bytes] = ()) -> list[Row]:
        return self._transact(lambda database: _whole(database.execute(SELECT.format(rows), keys)))

    def width(self) -> int:
        """Return the vectors' length, or 0 if there is none to tell it by."""
        return next(
            (len(data) // self.dtype.itemsize for _, _, data in self._select("SELECT rowid FROM vectors LIMIT 4")), 0
        )

    def read(self, keys: Iterable[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
        """Yield the vectors that are there and undamaged, each with its key."""
        wanted = list(dict.fromkeys(keys))
        for start in range(0, len(wanted), KEYS_AT_ONCE):
            chunk = wanted[start : start + KEYS_AT_ONCE]
            rows = self._select(f"SELECT rowid FROM vectors WHERE key IN ({','.join('?' * len(chunk))})", chunk)
            found = {key: data for key, _, data in rows}
            yield from ((key, np.frombuffer(found[key], self.dtype)) for key in chunk if key in found)

    def put(self, keys: Sequence[bytes], vectors: Tensor | np.ndarray) -> None:
        """Add vectors from the CPU, inside a `with` block. They reach the disk within seconds, or as it ends."""
        blobs = [vector.tobytes() for vector in np.asarray(vectors).astype(self.dtype)]
        self._pending += [(key, zlib.crc32(blob), blob) for key, blob in zip(keys, blobs, strict=True)]
        if time.monotonic() - self._written_at > WRITE_EVERY_SECONDS:
            self._write()

    def _write(self) -> None:
        if not self._pending:
            return
        with blame(f"cannot write to the feature cache {self.path}", OSError), self._lock:
            self._transact(lambda database: database.executemany(INSERT, self._pending))
        self._pending, self._written_at = [], time.monotonic()

    def __enter__(self) -> None:
        self._written_at = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._write()

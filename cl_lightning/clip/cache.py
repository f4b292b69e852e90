"""The feature cache."""

import hashlib
import sqlite3
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from cl_lightning.errors import blame
from cl_lightning.files import cache_folder

FORMAT_VERSION = 1  # also counts changes to decoding, which change the features
WRITE_EVERY_SECONDS = 2.0  # each write waits for the disk, and a GPU makes dozens of batches a second


class FeatureCache:
    """Float32 vectors by the hash of their input, in one SQLite file for each encoder and output.

    Each write is a transaction, so an interrupted run keeps what it encoded and several runs can share the file.
    """

    def __init__(self, *identity: str) -> None:
        name = hashlib.sha256("\0".join(identity).encode()).hexdigest()[:32]
        self.path = cache_folder() / f"features-v{FORMAT_VERSION}" / f"{name}.sqlite"
        self._pending: list[tuple[bytes, int, bytes]] = []

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with blame(f"cannot use the feature cache {self.path}, which is safe to delete", OSError, sqlite3.Error):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, crc INTEGER, data BLOB)")
                yield database

    def read(self, keys: Iterable[bytes]) -> Iterator[tuple[bytes, np.ndarray]]:
        """Yield the vectors that are there and undamaged, each with its key."""
        wanted = list(dict.fromkeys(keys))
        for start in range(0, len(wanted), 500):
            chunk = wanted[start : start + 500]
            query = f"SELECT key, crc, data FROM vectors WHERE key IN ({','.join('?' * len(chunk))})"
            with self._transaction() as database:
                rows = database.execute(query, chunk).fetchall()
            yield from ((key, np.frombuffer(data, "<f4")) for key, crc, data in rows if zlib.crc32(data) == crc)

    def put(self, keys: Sequence[bytes], vectors: Tensor) -> None:
        """Add vectors, inside a `with` block. They reach the disk within a few seconds, or as the block ends."""
        blobs = [vector.tobytes() for vector in vectors.to("cpu", torch.float32).numpy().astype("<f4")]
        self._pending += [(key, zlib.crc32(blob), blob) for key, blob in zip(keys, blobs, strict=True)]
        if time.monotonic() - self._written_at > WRITE_EVERY_SECONDS:
            self._write()

    def _write(self) -> None:
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?)", self._pending)
        self._pending, self._written_at = [], time.monotonic()

    def __enter__(self) -> None:
        self._written_at = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._write()

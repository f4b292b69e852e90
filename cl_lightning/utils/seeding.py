"""Random numbers that depend on the seed and the place in the run alone, so that a resumed run repeats them."""

import hashlib


def stable_hash(*parts: object) -> int:
    """Return a 63-bit hash that is the same in every process and on every machine."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(hashlib.sha256(text).digest()[:8]) >> 1

"""The one error that users are meant to see."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(Exception):
    """Something that the user can mend. The command line prints it without a traceback."""


class SharedError(InputError):
    """One that all ranks of a run raise, so that one of them is enough to print it."""


@contextmanager
def blame(what: object, *kinds: type[BaseException]) -> Iterator[None]:
    """Turn a library's errors of the given kinds into an `InputError` that starts with `what`."""
    try:
        yield
    except kinds as error:
        raise InputError(f"{what}: {' '.join(str(error).split())[:400] or type(error).__name__}") from error


def some(names: Iterable[object], most: int = 5) -> str:
    """List the first few names, quoted, and count the rest."""
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice, or nothing if none is near."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(choices), n=1))

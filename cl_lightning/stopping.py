"""How the command ends early: on a signal, or on bad input."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from cl_lightning.errors import InputError, SharedError, printable

SECONDS_TO_REPORT = 5


def is_speaker() -> bool:
    """Whether this process is the one of its node's ranks that prints."""
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def fail(error: InputError) -> NoReturn:
    if isinstance(error, SharedError) and not is_speaker():
        time.sleep(SECONDS_TO_REPORT)  # a launcher kills all ranks once one has ended, the speaker too
        sys.exit(1)
    sys.exit("\n".join(map(printable, f"cl-lightning: {error}".split("\n"))))


@contextmanager
def ending_on_signals(message: str) -> Iterator[None]:
    """End at once on Ctrl-C or SIGTERM, by that signal, so that a shell's loop stops too.

    Nothing is unwound or saved. Whatever is written must survive SIGKILL anyway.
    """
    speaker = is_speaker() and os.getpid()  # not the loader processes, which inherit the handler

    def end(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() == speaker:
            with suppress(OSError):
                os.write(2, f"\ncl-lightning: {message}\n".encode())
        signal.raise_signal(number)
        os._exit(128 + number)  # a container's first process is immune to its own signals

    before = {number: signal.signal(number, end) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

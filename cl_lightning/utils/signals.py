"""How the command ends early: on a signal, or on bad input."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from cl_lightning.utils.errors import InputError, SharedError
from cl_lightning.utils.escaping import printable

SIGNALS = (signal.SIGINT, signal.SIGTERM)
SECONDS_TO_HANDLE = 1
SECONDS_TO_REPORT = 5


def is_speaker() -> bool:
    """Whether this process is the one of its node's ranks that prints."""
    return os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0"


def fail(error: InputError) -> NoReturn:
    if isinstance(error, SharedError) and not is_speaker():
        time.sleep(SECONDS_TO_REPORT)  # a launcher kills all ranks once one has ended, the speaker too
        sys.exit(1)
    message = str(error).rpartition(f"{InputError.__module__}.InputError: ")[2].rstrip()  # after a loader's traceback
    sys.exit("\n".join(map(printable, f"cl-lightning: {message}".split("\n"))))


@contextmanager
def ending_on_signals(message: str) -> Iterator[None]:
    """End at once on Ctrl-C or SIGTERM, by that signal, so that a shell's loop stops too.

    Nothing is unwound or saved. Whatever is written must survive SIGKILL anyway.
    """
    speaker = is_speaker() and os.getpid()  # not the loader processes, which inherit the handler
    listener, alarm = socket.socketpair()

    def end(number: int, frame: object = None) -> None:
        if os.getpid() == speaker:
            with suppress(OSError):
                os.write(2, f"\ncl-lightning: {message}\n".encode())
        if threading.current_thread() is threading.main_thread():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        os._exit(128 + number)  # also a container's first process, which is immune to its own signals

    def stand_by() -> None:
        """Python's handler waits for the main thread, which may be waiting for another rank."""
        with listener:
            while received := listener.recv(1):
                if received[0] in SIGNALS:
                    time.sleep(SECONDS_TO_HANDLE)
                    end(received[0])

    alarm.setblocking(False)
    threading.Thread(target=stand_by, daemon=True).start()
    wakeup, handlers = signal.set_wakeup_fd(alarm.fileno()), {number: signal.signal(number, end) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        alarm.close()


if hasattr(os, "register_at_fork"):  # a signal to a forked process is not meant for its parent
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))

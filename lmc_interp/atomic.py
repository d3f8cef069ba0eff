"""Writing a file whole or not at all, and one writer at a time."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

_LOCK = ".lmc_interp.lock"
_PARTIAL = ".lmc_interp-partial"


def replace_file(file: Path, content: bytes) -> None:
    """Whenever this is cut short, the file is still what it was."""
    partial = file.with_name(f".{os.getpid()}-{threading.get_ident()}{_PARTIAL}")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def one_writer(folder: Path) -> Iterator[None]:
    """Make a folder, and refuse it to other processes and threads until this exits or is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / _LOCK, timeout=0, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"Another run is writing to {folder}. Wait for it, or choose a new folder."
        ) from None
    try:
        for left_over in folder.glob(f".*{_PARTIAL}"):
            left_over.unlink()
        yield
    finally:
        lock.release()

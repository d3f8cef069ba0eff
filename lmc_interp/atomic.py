"""Writing a file whole or not at all."""

import os
from pathlib import Path


def replace_file(file: Path, content: bytes) -> None:
    """Whenever this is cut short, the file is still what it was."""
    partial = file.with_name(f".{file.name}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)

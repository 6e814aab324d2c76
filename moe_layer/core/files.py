"""Writing a file so that a reader finds the old one or the new one, and never a part."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial-"  # starts the name of a folder that an export is still filling


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Gives a draft beside `path` to write to. It replaces `path` if the block ends well, and is removed if not."""
    draft = path.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}.draft{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

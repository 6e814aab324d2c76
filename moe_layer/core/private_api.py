"""Says so plainly when a library's private API has moved."""

import importlib.metadata
from collections.abc import Iterator
from contextlib import contextmanager

NEWEST_TESTED = {"torch": "2.16", "triton": "3.9", "transformers": "5.27", "trl": "1.21", "deepspeed": "0.20"}


class PrivateApiError(RuntimeError):
    def __init__(self, library: str, cause: str) -> None:
        super().__init__(
            f"moe_layer relies on a private part of {library} that differs in {library} "
            f"{importlib.metadata.version(library)} ({cause}). Upgrade moe_layer, or run "
            f'`pip install "{library}=={NEWEST_TESTED[library]}.*"`, the newest that it has been tested with'
        )


@contextmanager
def private_api_of(library: str) -> Iterator[None]:
    """Surrounds or decorates the few lines that use it, and nothing that runs a user's code."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        raise PrivateApiError(library, str(error)) from error

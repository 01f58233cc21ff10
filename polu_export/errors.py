"""The errors that users see. Each message is one line that names the cause."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class PoluError(Exception):
    """Bad input, or a job that could not be done. The command line exits with 2."""


class MismatchError(PoluError):
    """A model was checked and found wrong. The command line exits with 1."""


class ConflictError(PoluError):
    """A flag contradicts what a model says of itself."""


class PoluWarning(UserWarning):
    """Something was left out or removed. The command line prints it as a plain line."""


def warn(note: str) -> None:
    warnings.warn(note, PoluWarning, stacklevel=2)


def one_line(error: BaseException, limit: int = 300) -> str:
    """A library's message, fit to follow a colon."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Report whatever a library raises on a user's input as `what: cause`."""
    try:
        yield
    except PoluError:
        raise
    except Exception as error:
        raise PoluError(f"{what}: {one_line(error)}") from error

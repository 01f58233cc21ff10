"""Users' text, made safe to show."""

import unicodedata
from collections.abc import Sequence

_UNSAFE = {"Cc", "Cs", "Zl", "Zp"}  # controls, lone surrogates, line breaks
_DIRECTIONS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def printable(text: str) -> str:
    """`text` on one line, with whatever could steer a terminal spelled out."""
    return text if text.isprintable() else "".join(map(_spelled, text))


def _spelled(c: str) -> str:
    unsafe = unicodedata.category(c) in _UNSAFE or unicodedata.bidirectional(c) in _DIRECTIONS
    return ascii(c)[1:-1] if unsafe else c


def spreadsheet_text(text: str) -> str:
    """`text` as a CSV cell that no spreadsheet takes for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")

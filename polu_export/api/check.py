"""`check`: the package gate, with a checkpoint as its reference if one is given."""

import os
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from polu_export.errors import PoluError
from polu_export.package.results import Report
from polu_export.parity.check import check_package
from polu_export.runtime.session import CPU

if TYPE_CHECKING:
    from polu_export.frontend.load import Model


def check(
    package: str | os.PathLike[str],
    against: "Model | None" = None,
    *,
    data: str | os.PathLike[str] | None = None,
    files: Sequence[str] = (),
    provider: str = CPU,
    threads: int | None = None,
    **hints: Any,
) -> Report:
    """Check a package on this machine. Raises `PoluError` if it cannot be checked.

    `against` is a checkpoint or a torch module, and `hints` (`model`, `mean`, `std` and so on) say
    how to load it. Without `against`, ONNX files are checked without torch.
    """
    reference = None
    if against is not None:
        from polu_export.api.against import reference_from
        from polu_export.frontend.source import Hints

        reference = partial(reference_from, against, Hints(**hints))
    elif hints:
        raise PoluError(f"--{next(iter(hints)).replace('_', '-')} applies only with --against")
    return check_package(
        package, against=reference, data=data, files=files, provider=provider, threads=threads
    )

"""Parity as a pytest assertion."""

import os
from typing import Any

from polu_export.api.check import check
from polu_export.errors import MismatchError
from polu_export.package.results import Report


def assert_parity(package: str | os.PathLike[str], against: Any = None, **options: Any) -> Report:
    """Fail the test, naming the first wrong layer, unless `polu_export.check` passes."""
    __tracebackhide__ = True
    try:
        report = check(package, against, **options)
    except MismatchError as error:
        raise AssertionError(str(error)) from None
    if not report.passed:
        raise AssertionError("\n".join(report.problems))
    return report

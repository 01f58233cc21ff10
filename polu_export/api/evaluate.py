"""`eval`: the accuracy of a package's file or of a source."""

import os
from pathlib import Path
from typing import Any

from polu_export.data.open import open_dataset
from polu_export.errors import PoluError
from polu_export.package.read import is_in_package, open_package_or_file
from polu_export.runtime.evaluate import Accuracy, accuracy
from polu_export.runtime.files import open_runner


def evaluate(
    path: Path,
    data: str | os.PathLike[str],
    *,
    file: str | None = None,
    limit: int | None = None,
    threads: int | None = None,
    **hints: Any,
) -> Accuracy:
    dataset = open_dataset(data, "test").sample(limit)
    if is_in_package(path) and not hints:
        package, name = open_package_or_file(path, file)
        return accuracy(
            open_runner(package.path(name), threads), dataset, package.manifest.contract
        )
    if file:
        raise PoluError(f"--file chooses from a package, and {path} is not one")

    from polu_export.frontend.load import open_source
    from polu_export.frontend.running import contract_of, source_runner
    from polu_export.frontend.source import Hints

    source = open_source(path, Hints(**hints))
    runner = source_runner(source, threads)
    return accuracy(runner, dataset, contract_of(source, runner))

"""How often each file of a package picks the class that its checkpoint picks in torch."""

from pathlib import Path

import click

from polu_export.data.open import open_dataset
from polu_export.frontend.hints import Hints
from polu_export.frontend.resolve import open_source
from polu_export.package.read import open_package
from polu_export.runtime.engine import open_engine
from polu_export.runtime.evaluate import run_dataset, top_classes
from polu_export.util.markdown import table


@click.command(help=__doc__)
@click.argument("checkpoint", type=Path)
@click.argument("folder", type=Path)
@click.argument("data")
def main(checkpoint: Path, folder: Path, data: str) -> None:
    package, dataset = open_package(folder), open_dataset(data, "test")
    contract = package.manifest.contract
    labels, answers = contract.labels_of(dataset), {}
    engines = {"torch": open_source(checkpoint, Hints()).network.engine()}
    engines |= {a.name: open_engine(a, package.read(a.name)) for a in package.manifest.artifacts}
    for name, engine in engines.items():
        answers[name] = top_classes(run_dataset(engine, dataset, contract, name), contract, 1)[:, 0]
    rows = [
        [name, f"{(found == labels).mean():.2%}", f"{(found == answers['torch']).mean():.2%}"]
        for name, found in answers.items()
    ]
    print(table([f"{len(labels)} images", "top-1", "same class as torch"], rows))


if __name__ == "__main__":
    main()

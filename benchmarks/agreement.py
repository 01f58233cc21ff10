"""How often each file of a package picks the class that its checkpoint picks in torch."""

from pathlib import Path

import click
from polu_export.runtime.files import open_runner
from polu_export.runtime.torch_files import torch_runner

import polu_export
from polu_export.data.open import open_dataset
from polu_export.package.read import open_package
from polu_export.runtime.evaluate import top_classes
from polu_export.util.markdown import table


@click.command(help=__doc__)
@click.argument("checkpoint", type=Path)
@click.argument("folder", type=Path)
@click.argument("data")
def main(checkpoint: Path, folder: Path, data: str) -> None:
    package, dataset = open_package(folder), open_dataset(data, "test")
    contract = package.manifest.contract
    labels = dataset.labels_for(contract.classes, contract.class_count)
    runners = {"torch": torch_runner(polu_export.load(checkpoint))}
    runners |= {name: open_runner(package.path(name)) for name in package.manifest.models}
    answers = {n: top_classes(run, dataset, contract, n)[:, 0] for n, run in runners.items()}
    rows = [
        [name, f"{(found == labels).mean():.2%}", f"{(found == answers['torch']).mean():.2%}"]
        for name, found in answers.items()
    ]
    print(table([f"{len(labels)} images", "top-1", "same class as torch"], rows))


if __name__ == "__main__":
    main()

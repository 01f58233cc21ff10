"""`polu-export predict`."""

import csv
import math
import sys
from pathlib import Path
from typing import Any

import click

from polu_cli import options, process
from polu_cli.output import print_json, say, warn
from polu_export.api.options import EvalOptions
from polu_export.runtime.options import RunOptions
from polu_export.util.progress import progress
from polu_export.util.text import spreadsheet_text


@click.command("predict")
@click.argument("package", metavar="DIR", type=options.PATH)
@click.argument("images", metavar="IMAGE...", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--top", type=click.IntRange(min=1), default=1, show_default=True, help="Classes per picture."
)
@options.of(EvalOptions, RunOptions, without=["limit"])
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    package: Path, images: tuple[Path, ...], top: int, as_json: bool, as_csv: bool, **runtime: Any
) -> int:
    """Classify pictures and folders, or give their features. Exits with 2 if any is unreadable."""

    process.limit_torch(runtime["threads"])
    from polu_export.data.tree import list_pictures
    from polu_export.errors import PoluError
    from polu_export.runtime.predictor import Predictor

    if as_json and as_csv:
        raise click.UsageError("choose one of --json and --csv")
    predictor, paths = Predictor(package, **options.given(runtime)), list(list_pictures(images))
    readable, numbers = (path for path, error in paths if not error), not predictor.classes
    answers = predictor.embed_many(readable) if numbers else predictor.predict_many(readable, top)
    results = ((path, error or next(answers)) for path, error in paths)
    records: list[dict[str, object]] = []
    writer, failed = csv.writer(sys.stdout, lineterminator="\n"), False
    if as_csv:
        size = math.prod(predictor.contract.output_shape)
        writer.writerow(["image", *(range(size) if numbers else ("index", "label", "probability"))])
    # Lines that appear on a terminal show progress by themselves.
    silent = len(paths) > 100 and (as_json or not sys.stdout.isatty())
    with predictor, progress("Classifying", len(paths), shown=silent) as advance:
        for path, result in results:
            advance(1)
            if isinstance(result, PoluError):
                warn(f"error: {result}")
                records.append({"image": path, "error": result})
                failed = True
            elif not isinstance(result, list) and as_json:
                records.append({"image": path, "output": result.tolist()})
            elif not isinstance(result, list) and as_csv:
                writer.writerow([spreadsheet_text(str(path)), *map(str, result.ravel())])
            elif not isinstance(result, list):
                say(f"{path}: {' '.join(map(str, result.ravel()))}")
            elif as_json:
                records.append({"image": path, "predictions": result})
            elif as_csv:
                name = spreadsheet_text(str(path))
                writer.writerows(
                    [name, p.index, spreadsheet_text(p.label), f"{p.probability:.6f}"]
                    for p in result
                )
            else:
                say(f"{path}: " + ", ".join(f"{p.label} ({p.probability:.1%})" for p in result))
    if as_json:
        print_json(records)
    return 2 if failed else 0

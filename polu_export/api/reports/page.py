"""The report as one HTML page, with no script and nothing to fetch."""

import math
from pathlib import Path

from polu_export.api.bench import Timing, bench
from polu_export.api.inspect import describe
from polu_export.api.reports.html import write_html
from polu_export.api.reports.summary import HEADER, summary_rows
from polu_export.package.read import is_in_package, open_package
from polu_export.package.results import Report

_LOWEST, _DECADES = -9, 9  # the error bars' logarithmic scale


def _position(error: float) -> float:
    return round(100 * min(1, max(0, (math.log10(max(error, 1e-30)) - _LOWEST) / _DECADES)), 1)


def write_page(
    path: Path, folder: Path, report: Report, latency: bool, threads: int | None
) -> None:
    """`folder` may be another tool's file, of which only the report is known."""
    manifest, description = None, None
    timings: list[Timing] = []
    if is_in_package(folder):
        folder = folder if folder.is_dir() else folder.parent
        manifest, description = open_package(folder).manifest, describe(folder)
        if latency:
            names = [file.name for file in report.files]
            timings, _ = bench(folder, files=names, threads=threads, provider=report.provider)
    lossy = {a.name: manifest.accuracy.get(a.key) for a in manifest.artifacts} if manifest else {}
    layered = [file for file in report.files if file.layers]
    write_html(
        path,
        "page.html",
        report=report,
        manifest=manifest,
        description=description,
        header=HEADER,
        rows=summary_rows(report),
        layer_names=list(dict.fromkeys(layer.name for file in layered for layer in file.layers)),
        layers={file.name: {layer.name: layer for layer in file.layers} for file in layered},
        position=_position,
        lossy={name: result for name, result in lossy.items() if result},
        top=max(
            [1.0, *(layer.highest for layer in (description.exponents if description else ()))]
        ),
        timings={timing.file: timing for timing in timings},
    )

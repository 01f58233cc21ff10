"""The short tables of `check`, which its page shares, and of an export."""

from polu_export.package.manifest import Manifest
from polu_export.package.results import Report

HEADER = ("file", "inputs", "same answer", "median error", "largest error", "layers", "result")


def summary_rows(report: Report) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for file in report.files:
        passed = sum(layer.passed for layer in file.layers)
        layers = f"{passed}/{len(file.layers)}" if file.layers else "-"
        verdict = "FAIL" if file.problem else "pass"
        for i, result in enumerate(file.logits):
            median, largest = f"{result.median:.1e}", f"{result.largest:.1e}"
            if result.limits:
                median += f" (limit {result.limits.median:.1e})"
                largest += f" ({result.limits.largest:.1e})"
            figures = (
                f"{result.count} {result.inputs}",
                f"{result.agreement:.2f}%",
                median,
                largest,
            )
            rows.append(("", *figures, "", "") if i else (file.name, *figures, layers, verdict))
    return rows


def export_table(manifest: Manifest, times: dict[str, float]) -> tuple[list[str], list[list[str]]]:
    """`times` are in milliseconds. Accuracy is shown if there were labels to measure it by."""
    rows = []
    for artifact in manifest.artifacts:
        file, lossy = manifest.parity.file(artifact.name), manifest.accuracy.get(artifact.key)
        top1 = lossy.top1 if lossy else manifest.top1
        error = f"{file.logits[0].median:.1e}"
        rows.append(
            [
                artifact.name,
                f"{manifest.files[artifact.name].size / 1e6:.2f} MB",
                f"{times[artifact.name]:.2f}" if artifact.name in times else "-",
                "-" if top1 is None else f"{top1:.2f}%",
                f"pass, {len(file.layers)} layers" if file.layers else "pass",
                "lossy" if artifact.lossy else error,
            ]
        )
    return ["file", "size", "ms per picture", "accuracy", "parity", "median error"], rows

"""The short table that the terminal and the page share."""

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

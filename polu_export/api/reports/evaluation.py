"""An evaluation as lines of text, and as one HTML page with no script and nothing to fetch."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from polu_export.api.reports.html import write_html
from polu_export.data.images import read_image
from polu_export.runtime.answers import Answers
from polu_export.runtime.evaluation import ClassResult, Evaluation

_THUMBNAIL, _CHANGED = 128, 24
_TABLE_CLASSES, _MATRIX_PIXELS = 20, 1000
CLASS_HEADER = ("class", "images", "recall", "interval", "precision")


def headline(result: Evaluation) -> str:
    low, high = result.top1_interval
    text = f"top-1 {result.top1:.2f}% ({low:.2f} to {high:.2f}), top-5 {result.top5:.2f}%"
    if result.all_labels_interval:
        low, high = result.all_labels_interval
        text += f", all labels right {result.all_labels_right:.2f}% ({low:.2f} to {high:.2f})"
    return f"{text} on {result.images} images" + f" ({result.warning})" * bool(result.warning)


def trust(result: Evaluation) -> str:
    total = sum(each.answers for each in result.reliability)
    stated = sum(each.answers * each.stated for each in result.reliability) / total
    right = sum(each.answers * each.right for each in result.reliability) / total
    return (
        f"Its probabilities are off by {result.calibration_error:.1f} points on average: it states "
        f"{stated:.1f}% where {right:.1f}% is right."
    )


def class_rows(result: Evaluation) -> list[tuple[str, ...]]:
    """The lowest recall first."""

    def row(c: ClassResult) -> tuple[str, ...]:
        recall, precision = ("-" if v is None else f"{v:.1f}%" for v in (c.recall, c.precision))
        interval = "{:.0f} to {:.0f}".format(*c.recall_interval) if c.recall_interval else "-"
        return c.name, str(c.images), recall, interval, precision

    order = sorted(result.classes, key=lambda c: (c.recall is None, c.recall, -c.images))
    return list(map(row, order))


def write_evaluation(
    path: Path, answers: Answers, result: Evaluation, facts: dict[str, str]
) -> None:
    comparison = result.against
    changed = comparison.changed[:_CHANGED] if comparison else []
    places = sorted({each.place for each in result.worst} | {each.place for each in changed})
    pictures = (read_image(*item) for item in answers.dataset.fetch(answers.dataset.rows[places]))
    shown = sorted({label for labels in (*answers.truth, *answers.given) for label in labels})
    counts = _matrix(answers, shown)
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    write_html(
        path,
        "evaluation.html",
        result=result,
        comparison=comparison,
        changed=changed,
        facts=facts,
        headline=headline(result),
        trust=trust(result),
        header=CLASS_HEADER,
        rows=class_rows(result),
        thumbnails=dict(zip(places, map(_thumbnail, pictures), strict=True)),
        names=[answers.names[label] for label in shown],
        cells=np.dstack([counts, shares]).tolist() if len(shown) <= _TABLE_CLASSES else None,
        matrix=_drawn(shares) if len(shown) > _TABLE_CLASSES else None,
    )


def _matrix(answers: Answers, shown: Sequence[int]) -> np.ndarray:
    """With very many classes, neighbours share a cell."""
    side = min(len(shown), _MATRIX_PIXELS)
    at, counts = {c: i * side // len(shown) for i, c in enumerate(shown)}, np.zeros((side, side))
    for (true, said), count in answers.mistakes().items():
        counts[at[true], at[said]] += count
    for true_labels, given in zip(answers.truth, answers.given, strict=True):
        for label in set(true_labels) & set(given):
            counts[at[label], at[label]] += 1
    return counts


def _drawn(shares: np.ndarray) -> str:
    """Right answers in green and mistakes in red. Among many classes, a cell is made to show."""
    ink = np.where(np.eye(len(shares), dtype=bool)[..., None], (42, 138, 92), (210, 60, 60))
    depth = np.sqrt(shares)[..., None]
    image = Image.fromarray((255 + depth * (ink - 255)).astype(np.uint8))
    return _embedded(image.filter(ImageFilter.MinFilter(3)) if len(shares) > 300 else image, "PNG")


def _thumbnail(image: Image.Image) -> str:
    image = image.copy()
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _embedded(image, "JPEG")


def _embedded(image: Image.Image, kind: str) -> str:
    image.info.clear()  # A photo's comments and profile stay out of the page.
    image.save(content := io.BytesIO(), kind, quality=90)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"

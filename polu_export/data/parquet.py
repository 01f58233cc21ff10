"""Parquet shards as Hugging Face lays them out."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from polu_export.data.dataset import Dataset, Item, Parts, Rows, number
from polu_export.data.splits import split_of
from polu_export.data.table import LABEL_COLUMNS
from polu_export.errors import PoluError, explained


def read_parquet(root: Path, names: list[str]) -> Parts:
    """Shards are `[configuration/]split-00000.parquet` or `[configuration/]split/0000.parquet`."""
    parts: dict[str, list[Path]] = {}
    configurations = set()
    for name in names:
        *folders, stem = name.rpartition(".")[0].split("/")
        stem = re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", stem)
        by_folder = folders and not split_of(stem) and split_of(folders[-1])
        parts.setdefault(folders.pop() if by_folder else stem, []).append(root / name)
        configurations.add("/".join(folders))
    if len(configurations) > 1:
        listed = ", ".join(sorted(name or "." for name in configurations))
        raise PoluError(f"{root} holds several configurations ({listed}): pass the folder of one")
    if not any(map(split_of, parts)):
        parts = {"": [root / name for name in names]}
    return {name: partial(_read_shards, shards) for name, shards in parts.items()}


def _read_shards(shards: list[Path]) -> Dataset:
    counts: list[int] = []
    values: list[object] = []
    with explained(f"cannot read {shards[0]}"):
        columns = column, label, names = _columns(pq.read_schema(shards[0]))
    for shard in shards:
        with explained(f"cannot read {shard}"), pq.ParquetFile(shard) as file:
            if _columns(file.schema_arrow) != columns:
                raise ValueError(f"its columns or classes are not those of {shards[0].name}")
            counts.append(file.metadata.num_rows)
            values += file.read([label])[label].to_pylist() if label else []

    def fetch(rows: Rows) -> Iterator[Item]:
        start = 0
        for shard, count in zip(shards, counts, strict=True):
            yield from _items(shard, column, rows[(rows >= start) & (rows < start + count)] - start)
            start += count

    with explained(f"cannot read the labels of {shards[0]}"):
        return Dataset(np.arange(sum(counts)), fetch, *_number(values, names))


def _columns(schema: pa.Schema) -> tuple[str, str | None, list[str] | None]:
    """The column of images, the column of labels and the class names."""
    images = [field.name for field in schema if _holds_images(field.type)]
    if not images:
        raise ValueError("it has no image column (bytes, or a struct with a 'bytes' field)")
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = info.get("info", {}).get("features", {})
    named = {k: v["names"] for k, v in features.items() if isinstance(v, dict) and "names" in v}
    labels = [name for name in LABEL_COLUMNS if name in schema.names][:1] or list(named)
    if len(labels) > 1:
        raise ValueError(f"the labels may be any of {', '.join(labels)}: name their column 'label'")
    return (images[0], labels[0], named.get(labels[0])) if labels else (images[0], None, None)


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _number(values: list[object], names: list[str] | None) -> tuple[Rows | None, tuple[str, ...]]:
    if all(value in (None, -1) for value in values):  # How Hugging Face marks withheld labels.
        return None, ()
    if all(isinstance(value, str) for value in values):
        return number(list(map(str, values)))
    if not all(
        isinstance(value, int | float) and value >= 0 and value % 1 == 0 for value in values
    ):
        raise ValueError("each row must have one label: a name, or a whole number from 0")
    labels = np.array(values, np.int64)
    if names and labels.max() >= len(names):
        raise ValueError("some lie outside its list of classes")
    return (labels, tuple(names)) if names else number(labels.astype(str).tolist())


def _items(shard: Path, column: str, rows: Rows) -> Iterator[Item]:
    with (
        explained(f"cannot read {shard}"),
        pq.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file,
    ):
        start = 0
        for batch in file.iter_batches(64, columns=[column], use_threads=False):
            first, last = np.searchsorted(rows, [start, start + len(batch)])
            if first == len(rows):
                return
            cells = batch[column]
            cells = cells.field("bytes") if pa.types.is_struct(cells.type) else cells
            for row in rows[first:last].tolist():
                yield cells[row - start].as_py() or b"", f"row {row} of {shard}"
            start += len(batch)

"""Parquet shards as Hugging Face lays them out."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from polu_export.data import columns
from polu_export.data.dataset import Dataset, Item, Part, Parts, Rows, number
from polu_export.data.images import READABLE
from polu_export.data.matching import Naming
from polu_export.data.options import DataOptions
from polu_export.data.splits import split_of
from polu_export.data.tree import Tree
from polu_export.errors import PoluError, explained, warn
from polu_export.util.text import some


def read_parquet(tree: Tree, options: DataOptions) -> Parts:
    """Shards are `[configuration/]split-00000.parquet` or `[configuration/]split/0000.parquet`.

    A file without a column of images is no shard.
    """
    groups: dict[str, list[Path]] = {}
    configurations = set()
    for name in tree.ending(".parquet"):
        with explained(f"cannot read {tree.root / name}"):
            file = tree.open(name)
            schema = pq.read_schema(io.BytesIO(file) if isinstance(file, bytes) else file)
        if not any(_holds_images(field.type) for field in schema):
            continue
        if isinstance(file, bytes):
            raise PoluError(f"{tree.root} holds parquet files: unpack it")
        *folders, stem = name.rpartition(".")[0].split("/")
        stem = re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", stem)
        by_folder = folders and not split_of(stem) and split_of(folders[-1])
        groups.setdefault(folders.pop() if by_folder else stem, []).append(file)
        configurations.add("/".join(folders))
    if len(configurations) > 1:
        listed = ", ".join(sorted(name or "." for name in configurations))
        raise PoluError(
            f"{tree.root} holds several configurations ({listed}): pass the folder of one"
        )
    if groups and (loose := tree.ending(*READABLE)):
        warn(f"Left out {len(loose)} pictures beside the parquet files: {some(loose)}.")
    if groups and not any(map(split_of, groups)):
        groups = {"": sorted(shard for shards in groups.values() for shard in shards)}
    parts: Parts = {}
    for name, shards in groups.items():
        for split, part in _read_shards(shards, name, options).items():
            if parts.setdefault(split, part) is not part:
                raise PoluError(
                    f"both a file's name and a column give {tree.root} the split {split}: pass "
                    "one file, or --split-column none"
                )
    return parts


def _read_shards(shards: list[Path], name: str, options: DataOptions) -> Parts:
    """Their one part, or those into which a column divides them."""
    counts: list[int] = []
    with explained(f"cannot read {shards[0]}"):
        layout = column, label, named = _columns(schema := pq.read_schema(shards[0]), options)
    values: dict[str, list[Any]] = {
        field.name: [] for field in schema if field.name == label or _is_plain(field.type)
    }
    for shard in shards:
        with explained(f"cannot read {shard}"), pq.ParquetFile(shard) as file:
            if _columns(file.schema_arrow, options) != layout:
                raise ValueError(f"its columns or classes are not those of {shards[0].name}")
            counts.append(file.metadata.num_rows)
            for header, cells in values.items():
                cells += file.read([header])[header].to_pylist()

    def fetch(rows: Rows) -> Iterator[Item]:
        start = 0
        for shard, count in zip(shards, counts, strict=True):
            yield from _items(shard, column, rows[(rows >= start) & (rows < start + count)] - start)
            start += count

    def dataset(rows: Rows) -> Dataset:
        with explained(f"cannot read the labels of {shards[0]}"):
            cells = [labels[row] for row in rows] if labels else []
            naming: Naming = "list" if label in named else "table"
            return Dataset(rows, fetch, *_number(cells, named.get(label or "")), naming)

    labels = values.pop(label) if label else None
    texts = {header: [_text(v, named.get(header)) for v in values[header]] for header in values}
    with explained(f"cannot read {shards[0]}"):
        found = columns.find_splits(texts, options.split_column)
    splits = np.array(found[1] if found else [name] * sum(counts), str)
    rows = {
        split: np.flatnonzero(splits == split) for split in np.unique(splits).tolist() or [name]
    }
    return {split: Part(len(own), partial(dataset, own)) for split, own in rows.items()}


def _text(value: object, names: list[str] | None) -> str:
    return "" if value is None else names[value] if names and isinstance(value, int) else str(value)


def _columns(
    schema: pa.Schema, options: DataOptions
) -> tuple[str, str | None, dict[str, list[str]]]:
    """The column of images, the column of labels, and the names that each column's numbers have."""
    images = [field.name for field in schema if _holds_images(field.type)]
    if options.image_column:
        image = columns.chosen(images, options.image_column, "--image-column")
    else:
        image = columns.only(
            [*filter(columns.speaks_of_pictures, images)] or images, "--image-column"
        )
    if image is None:
        raise ValueError("it has no image column (bytes, or a struct with a 'bytes' field)")
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = info.get("info", {}).get("features", {})
    kinds = {k: v.get("feature", v) for k, v in features.items() if isinstance(v, dict)}  # or lists
    named = {header: kind["names"] for header, kind in kinds.items() if "names" in kind}
    if options.label_column:
        return image, columns.chosen(schema.names, options.label_column, "--label-column"), named
    classes = [header for header in named if not all(map(split_of, named[header]))]
    return (
        image,
        columns.only(columns.named_labels(schema.names) or classes, "--label-column"),
        named,
    )


def _is_plain(kind: pa.DataType) -> bool:
    return not (pa.types.is_nested(kind) or _holds_images(kind) or pa.types.is_floating(kind))


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _number(values: list[object], names: list[str] | None) -> tuple[Rows | None, tuple[str, ...]]:
    if any(isinstance(value, list) for value in values):
        spelled = ([names[i] for i in v] if names and isinstance(v, list) else v for v in values)
        return number([columns.one_label(value) for value in spelled])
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

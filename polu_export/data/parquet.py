"""Parquet shards as Hugging Face lays them out."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from polu_export.data.dataset import SPLIT_NAMES, Dataset, NoSuchSplitError, Rows, Split
from polu_export.data.images import Pixels, Size, read_image
from polu_export.errors import PoluError, explained

_LABEL_COLUMNS = ("label", "fine_label", "labels")


def read_parquet(root: Path, shards: list[Path], split: Split) -> Dataset:
    shards, divided = _shards_of(root, shards, split)
    with explained(f"cannot read {shards[0]}"):
        schema = pq.read_schema(shards[0])
        column = next((field.name for field in schema if _holds_images(field.type)), None)
        label = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        names = info.get("info", {}).get("features", {}).get(label, {}).get("names")
    if column is None:
        raise PoluError(f"{shards[0]} has no image column (a struct with a 'bytes' field)")
    counts, parts = [], []
    for shard in shards:
        with explained(f"cannot read {shard}"), pq.ParquetFile(shard) as file:
            counts.append(file.metadata.num_rows)
            if label:
                values = file.read([label])[label]
                if values.null_count:
                    raise PoluError(f"{shard}: some rows have no {label}")
                parts.append(values.to_numpy())

    def read(rows: Rows, size: Size | None) -> Iterator[Pixels]:
        start = 0
        for shard, count in zip(shards, counts, strict=True):
            wanted = rows[(rows >= start) & (rows < start + count)] - start
            yield from _decode(shard, column, wanted, size)
            start += count

    labels, classes = _number(np.concatenate(parts), names, root) if label else (None, None)
    return Dataset(np.arange(sum(counts)), read, labels, classes, split if divided else None)


def _holds_images(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _shards_of(root: Path, shards: list[Path], split: Split) -> tuple[list[Path], bool]:
    """The shards of a split, and whether the shards are named by split at all."""
    if root.is_file():
        return shards, False

    def named(name: str) -> list[Path]:
        return [s for s in shards if name in re.split("[^a-z]+", str(s.relative_to(root)).lower())]

    for name in SPLIT_NAMES[split]:
        if found := named(name):
            return found, True
    if any(named(name) for names in SPLIT_NAMES.values() for name in names):
        raise NoSuchSplitError(f"{root} has no {split} split: pass the parquet file that you mean")
    return shards, False


def _number(
    values: np.ndarray, names: list[str] | None, root: Path
) -> tuple[Rows | None, tuple[str, ...] | None]:
    if values.dtype == object:
        found, labels = np.unique(values, return_inverse=True)
        return labels, tuple(map(str, found))
    if (values == -1).all():  # How Hugging Face marks a split whose labels are withheld.
        return None, None
    if values.min() < 0 or (names and values.max() >= len(names)):
        raise PoluError(f"{root} has labels outside its list of classes")
    return values.astype(np.int64), tuple(names) if names else None


def _decode(shard: Path, column: str, rows: Rows, size: Size | None) -> Iterator[Pixels]:
    with (
        explained(f"cannot read {shard}"),
        pq.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file,
    ):
        start = 0
        for batch in file.iter_batches(256, columns=[column], use_threads=False):
            first, last = np.searchsorted(rows, [start, start + len(batch)])
            if first == len(rows):
                return
            encoded = batch[column].field("bytes")
            for row in rows[first:last]:
                content = io.BytesIO(encoded[row - start].as_py())
                yield read_image(content, size, f"row {row} of {shard}")
            start += len(batch)

"""A data set at the network's size, decoded once into a temporary file."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from polu_export.data.dataset import Dataset
from polu_export.data.transform import Size
from polu_export.errors import PoluError, explained
from polu_export.package.contract import Contract
from polu_export.training.division import balanced
from polu_export.util.progress import progress


def require_room(count: int, contract: Contract, folder: Path) -> None:
    needed, free = count * _image_bytes(contract), shutil.disk_usage(folder).free
    if needed > 0.9 * free:
        raise PoluError(
            f"{count} images at this size take {needed / 1e9:.1f} GB while the run lasts, and "
            f"{folder} has {free / 1e9:.1f} GB free: lower --size or --limit"
        )


def _image_bytes(contract: Contract) -> int:
    return 3 * contract.shape[1] * contract.shape[2]


class Images:
    """Memory does not grow with them. A GPU holds them itself if they take little of its room."""

    def __init__(
        self, dataset: Dataset, contract: Contract, device: torch.device, folder: Path
    ) -> None:
        labels = contract.labels_of(dataset)
        self._labels = labels
        self.labels, self._device = torch.tensor(labels, device=device), device
        self._shape, self._size = (3, *contract.shape[1:]), _image_bytes(contract)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` closes it.)
        digest = hashlib.sha256(labels.tobytes())
        with (
            progress("Reading images", len(dataset)) as advance,
            explained(f"cannot write in {folder}"),
        ):
            for batch in map(np.ascontiguousarray, dataset.batches(contract.for_pictures())):
                self._file.write(batch.data)
                digest.update(batch.data)
                advance(len(batch))
        self.fingerprint = digest.hexdigest()
        self._held: Tensor | None = None
        if device.type == "cuda" and len(self) * self._size < torch.cuda.mem_get_info()[0] / 16:
            self._held = torch.cat(list(self.split(1024)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """uint8 `[rows, 3, height, width]`."""
        if self._held is not None:
            return self._held[rows]
        pixels = np.empty((len(rows), *self._shape), np.uint8)
        for row, image in zip(rows.tolist(), pixels, strict=True):
            self._file.seek(row * self._size)
            self._file.readinto(image)
        return torch.from_numpy(pixels).to(self._device)

    def rows(self, balance: bool) -> Tensor:
        """Those of one epoch, in order and on the CPU."""
        return torch.from_numpy(balanced(self._labels)) if balance else torch.arange(len(self))

    def split(self, size: int) -> Iterator[Tensor]:
        return (pixels for pixels, _ in self.batches(torch.arange(len(self)), size))

    def batches(self, rows: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Pixels and labels."""
        return ((self[part], self.labels[part]) for part in rows.to(self._device).split(size))

    def close(self) -> None:
        self._file.close()


def usual_size(dataset: Dataset) -> Size:
    """The images' own, if that is small and uniform."""
    size, *others = dataset.sizes(32)
    return size if not others and min(size) >= 8 and max(size) <= 96 else (32, 32)

"""The folder of a run: its settings, checkpoints and metrics."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from polu_export.errors import PoluError, explained
from polu_export.training.settings import Settings
from polu_export.util.files import write_text

SETTINGS, BEST, LAST, METRICS = "settings.json", "model.pt", "last.pt", "metrics.csv"
RUNS = Path("runs")


class Epoch(msgspec.Struct, frozen=True):
    """One row of the metrics. Errors are top-1, in percent."""

    epoch: int
    train_loss: float
    train_error: float
    validation_error: float
    seconds: float


def create_run(folder: Path | None, settings: Settings) -> Path:
    """Start a run in an empty folder: by default, the next free `runs/run-NNN`."""
    with explained(f"cannot write {folder or RUNS}"):
        if folder is None:
            folder = next(path for n in count(1) if not (path := RUNS / f"run-{n:03}").exists())
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise PoluError(f"{folder} is not empty: pass --resume to continue it, or another -o")
        with (folder / SETTINGS).open("xb") as file:  # Of two runs that race here, one fails.
            file.write(msgspec.json.format(msgspec.json.encode(settings)))
    return folder


def latest_run() -> Path:
    found = sorted(RUNS.glob(f"*/{SETTINGS}"), key=lambda path: path.stat().st_mtime)
    if not found:
        raise PoluError(f"there is no run to resume in {RUNS}/: pass its folder with -o")
    return found[-1].parent


def read_settings(folder: Path) -> Settings:
    with explained(f"there is no run to resume in {folder}"):
        fields = msgspec.json.decode((folder / SETTINGS).read_bytes())
        if "recipe" not in fields:  # A run of checkpoint format 1 stretched its pictures.
            fields["architecture"]["stretch"] = True
        return msgspec.convert(fields, Settings)


@contextmanager
def hold_run(folder: Path) -> Iterator[None]:
    """Keep other processes out. The system frees the lock if this one is killed."""
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise PoluError(f"another process is training in {folder}") from None
    with lock:
        for name in (BEST, LAST, METRICS):  # Left by a process that was killed as it saved.
            for leftover in folder.glob(f".{name}.*.tmp"):
                leftover.unlink()
        yield


def write_metrics(folder: Path, history: list[Epoch]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(Epoch.__struct_fields__)
    writer.writerows([round(value, 4) for value in msgspec.structs.astuple(row)] for row in history)
    write_text(folder / METRICS, text.getvalue())

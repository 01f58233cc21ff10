"""The folder of a run: its settings, checkpoints and metrics."""

import csv
import io
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from polu_export.errors import PoluError, explained
from polu_export.package.migrate import run_fields
from polu_export.training.settings import Settings
from polu_export.util.files import scratch_name, write_text

SETTINGS, BEST, LAST, METRICS = "settings.json", "model.pt", "last.pt", "metrics.csv"
SOURCE, CURVES = "source", "curves.png"
RUNS = Path("runs")
_PUBLISHED_FILES = ("*.json", "model*.safetensors", "pytorch_model*.bin")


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


def keep_source(folder: Path, source: Path) -> None:
    """Copy a file or a published model's folder, so that the run resumes whatever becomes of it."""
    scratch = scratch_name(folder / SOURCE)
    with explained(f"cannot copy {source} to {folder}"), ExitStack() as stack:
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        scratch.mkdir()
        published = [path for pattern in _PUBLISHED_FILES for path in source.glob(pattern)]
        for path in published or [source]:
            shutil.copyfile(path, scratch / path.name)
        scratch.rename(folder / SOURCE)


def kept_source(folder: Path) -> Path | None:
    files = sorted((folder / SOURCE).glob("*"))
    return folder / SOURCE if files[1:] else next(iter(files), None)


def abandon_run(folder: Path) -> None:
    """Remove what `create_run` and `keep_source` wrote, so that the folder can be used again."""
    shutil.rmtree(folder / SOURCE, ignore_errors=True)
    for name in (SETTINGS, ".lock"):
        (folder / name).unlink(missing_ok=True)


def latest_run() -> Path:
    found = sorted(RUNS.glob(f"*/{SETTINGS}"), key=lambda path: path.stat().st_mtime)
    if not found:
        raise PoluError(f"there is no run to resume in {RUNS}/: pass its folder with -o")
    return found[-1].parent


def read_settings(folder: Path) -> Settings:
    with explained(f"there is no run to resume in {folder}"):
        fields = msgspec.json.decode((folder / SETTINGS).read_bytes())
        return msgspec.convert(run_fields(fields), Settings)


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

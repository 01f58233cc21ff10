"""Fetching CIFAR by name, once."""

import hashlib
import os
import urllib.request
from pathlib import Path

from polu_export.data.cifar import MAX_UNPACKED
from polu_export.errors import PoluError, explained
from polu_export.util.files import atomic_write, checksum
from polu_export.util.progress import progress

HOME = "https://www.cs.toronto.edu/~kriz"
# The MD5 sums published on the data set's page.
ARCHIVES = {
    "cifar10": ("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}


def fetch(name: str) -> Path:
    """The verified archive, from the cache or else from its home or `POLU_EXPORT_MIRROR`."""
    filename, expected = ARCHIVES[name]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "polu-export" / filename
    if path.is_file() and checksum(path, "md5") == expected:
        return path
    url = f"{os.environ.get('POLU_EXPORT_MIRROR', HOME).rstrip('/')}/{filename}"
    digest = hashlib.md5()
    with (
        atomic_write(path) as file,
        explained(f"cannot download {url}"),
        urllib.request.urlopen(url, timeout=30) as response,
        progress(f"Downloading {filename}", response.length) as advance,
    ):
        while file.tell() < MAX_UNPACKED and (block := response.read(2**20)):
            file.write(block)
            digest.update(block)
            advance(len(block))
        if digest.hexdigest() != expected:
            raise PoluError(f"{url} does not match its published checksum: cut off or altered")
    return path

"""Fetching CIFAR by name, once."""

import os
from pathlib import Path

from polu_export.errors import PoluError, one_line
from polu_export.util.files import cache_folder
from polu_export.util.progress import progress

HOME = "https://www.cs.toronto.edu/~kriz"
# The MD5 sums published on the data set's page.
ARCHIVES = {
    "cifar10": ("cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}
RETRIES = 2


def fetch(name: str) -> Path:
    """The verified archive, from the cache or else from its home or `POLU_EXPORT_MIRROR`."""
    import pooch

    filename, md5 = ARCHIVES[name]
    base = f"{os.environ.get('POLU_EXPORT_MIRROR', HOME).rstrip('/')}/"
    cache = cache_folder()
    store = pooch.Pooch(cache, base, {filename: f"md5:{md5}"}, retry_if_failed=RETRIES)
    try:
        with progress(f"Fetching {filename}"):
            return Path(store.fetch(filename, downloader=pooch.HTTPDownloader(timeout=30)))
    except (OSError, ValueError) as error:
        wrong = isinstance(error, ValueError) and "hash" in str(error)
        cause = "it does not match its published checksum" if wrong else one_line(error)
        raise PoluError(
            f"cannot download {base}{filename} ({cause}): set POLU_EXPORT_MIRROR to another base "
            "URL, or pass the path of a copy"
        ) from error

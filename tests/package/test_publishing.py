"""Whichever file-system call fails or is the last, the destination holds one whole package."""

import itertools
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

from polu_export import PoluError, Predictor, check
from polu_export.package import write
from polu_export.package.read import open_package
from tests.helpers import ROOT

OLD, NEW = (ROOT / "tests" / "formats" / name / "package" for name in ("v1", "v2"))
CALLS = "chmod fsync link listdir lstat mkdir open rename replace rmdir scandir stat symlink unlink"
OWN = {"notes.txt": "mine", "logs/today.txt": "also mine"}


def publish(folder, patch, fail_at, fail, can_exchange):
    """True if there were fewer calls than `fail_at`."""
    count = itertools.count()

    def failing(call):
        def wrapped(*args, **keywords):
            if next(count) == fail_at:
                fail()
            return call(*args, **keywords)

        return wrapped

    with suppress(PoluError), write.staged(folder) as new:
        shutil.copytree(NEW, new, dirs_exist_ok=True)
        for name in CALLS.split():
            patch.setattr(os, name, failing(getattr(os, name)))
        patch.setattr(
            write, "exchange", failing(write.exchange if can_exchange else lambda *_: False)
        )
    return next(count) <= fail_at


def full_disk():
    raise OSError(28, os.strerror(28))


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("killed", [False, True])
def test_a_failure_at_every_call(tmp_path, killed, can_exchange):
    seen = set()
    for fail_at in itertools.count():
        folder = shutil.copytree(OLD, tmp_path / str(fail_at) / "p")
        (folder / "logs").mkdir()
        for name, text in OWN.items():
            (folder / name).write_text(text)
        with pytest.MonkeyPatch.context() as patch:
            if not killed:
                finished = publish(folder, patch, fail_at, full_disk, can_exchange)
            elif child := os.fork():
                finished = os.waitpid(child, 0)[1] == 0
            else:
                try:
                    publish(folder, patch, fail_at, lambda: os._exit(9), can_exchange)
                finally:
                    os._exit(0)
        if killed and not can_exchange:  # The next export finishes the work, even if it fails.
            with suppress(KeyError), write.staged(folder):
                raise KeyError
        package = open_package(folder)
        for name in package.manifest.files:
            package.verify(name)
        assert {name: (folder / name).read_text() for name in OWN} == OWN, fail_at
        seen.add(package.manifest.version)
        shutil.rmtree(folder.parent)
        if finished:
            break
    assert (seen, package.manifest.version) == ({1, 2}, 2)


def test_an_export_never_replaces_its_source(refused, package_copy):
    refused("which this export reads", package_copy / "model.onnx", "-o", package_copy)


def test_names_and_weights_come_from_one_export(tmp_path, monkeypatch):
    folder = shutil.copytree(OLD, tmp_path / "p")
    read = type(folder).read_bytes

    def replaced_meanwhile(path):
        shutil.copytree(NEW, folder, dirs_exist_ok=True)
        return read(path)

    monkeypatch.setattr(type(folder), "read_bytes", replaced_meanwhile)
    with pytest.raises(PoluError, match="replaced as it was read"):
        Predictor(folder)


def with_own_mounts(mount, folder, destination):
    """Publishes `NEW` after the shell command `mount`, and gives what went wrong."""
    code = (
        "import pathlib, shutil, sys; from polu_export import check; "
        "from polu_export.package.write import staged\n"
        "with staged(pathlib.Path(sys.argv[1])) as new:\n"
        "    shutil.copytree(sys.argv[2], new, dirs_exist_ok=True)\n"
        "assert check(sys.argv[1]).passed"
    )
    unshare = [shutil.which("unshare") or "false", "--map-root-user", "--mount"]
    python = sys.executable, "-W", "ignore", "-c"  # torch's loaders warn in some releases.
    script = f'{mount} || exit; touch mounted; exec "$@"'
    command = [*unshare, "sh", "-c", script, "sh", *python, code, destination, NEW]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if not (folder / "mounted").exists():
        pytest.skip("this user may not mount")
    return done.stderr


def test_a_folder_that_is_mounted_in_a_package_keeps_its_files(tmp_path):
    shutil.copytree(OLD, tmp_path / "my package")
    for name in ("photos", "my package/photos"):
        (tmp_path / name).mkdir()
    (tmp_path / "photos" / "a.png").touch()
    said = with_own_mounts("mount --bind photos my*/photos", tmp_path, "my package")
    assert "mount point" in said
    assert (tmp_path / "photos" / "a.png").exists()


def test_a_package_in_a_containers_image_is_replaced(tmp_path):
    shutil.copytree(OLD, tmp_path / "image" / "p")
    for name in ("upper", "work", "root"):
        (tmp_path / name).mkdir()
    mount = "mount -t overlay overlay -o userxattr,lowerdir=image,upperdir=upper,workdir=work root"
    assert with_own_mounts(mount, tmp_path, "root/p") == ""
    assert open_package(tmp_path / "upper" / "p").manifest.version == 2


@pytest.mark.parametrize("package", [OLD, NEW])
def test_a_package_survives_windows_line_ends(package, tmp_path):
    folder = shutil.copytree(package, tmp_path / "p")
    for name in ("README.md", "manifest.json"):
        (folder / name).write_bytes((folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert check(folder).passed
    (folder / "README.md").write_bytes((folder / "README.md").read_bytes().replace(b"e", b"E"))
    with pytest.raises(PoluError, match="checksum"):
        check(folder)

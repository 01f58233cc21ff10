"""Which files of a package a command runs."""

from importlib.util import find_spec

from polu_export.api.options import FileChoice
from polu_export.errors import PoluError
from polu_export.package.artifacts import MODULE, Artifact
from polu_export.package.read import Package


def choose_files(package: Package, choice: FileChoice) -> tuple[list[Artifact], dict[str, str]]:
    """The files to run, and why each other model file is not run."""
    held = package.manifest.artifacts
    if choice.native and not any(artifact.format.is_code for artifact in held):
        raise PoluError(f"{package.folder} holds no native library: export it with --native")
    named = [package.artifact(name) for name in choice.files]
    wanted = [a for a in held if a in named or (choice.native if a.format.is_code else not named)]
    skipped = dict.fromkeys(package.manifest.unknown, "this release does not know its kind")
    for artifact in held:
        if artifact.format.is_code and artifact not in wanted and not named:
            skipped[artifact.name] = "it is code; pass --native to run it"
        elif artifact.format is MODULE and not named and not find_spec("wasmtime"):
            skipped[artifact.name] = "it needs wasmtime, which is not installed"
    return [artifact for artifact in wanted if artifact.name not in skipped], skipped

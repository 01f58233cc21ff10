"""The files of a new package, each built, gated and written in turn."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx
import onnx_ir as ir

from polu_export.api.environment import versions
from polu_export.api.torch_files import SourceJob
from polu_export.compiler.job import Built, Job
from polu_export.errors import MismatchError, PoluError, explained
from polu_export.frontend.networks.of_onnx import OnnxNetwork
from polu_export.frontend.source import Source
from polu_export.frontend.trace import Traced
from polu_export.graph.layers import VARIANT_KEY, Noise
from polu_export.graph.operators import is_standard
from polu_export.package import triton
from polu_export.package.artifacts import ONNX, PLAIN, Artifact
from polu_export.package.manifest import GOLDEN, MANIFEST, README, File, Manifest
from polu_export.package.readme import package_readme
from polu_export.package.results import LossyResult, Report
from polu_export.parity.gate import Gate
from polu_export.parity.golden import (
    MAIN,
    Goldens,
    dump_record,
    own_golden,
    within_share,
)
from polu_export.runtime.backends import CPU
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.engine import open_engine
from polu_export.runtime.evaluate import top_classes
from polu_export.util.memory import spilled
from polu_export.util.progress import progress


def _is_standard(source: Source) -> bool:
    return not isinstance(source.network, OnnxNetwork) or is_standard(source.network.model)


class Writer:
    """Builds each file, puts it through the gate and writes it, one file in memory at a time."""

    def __init__(self, folder: Path, gate: Gate, goldens: Goldens) -> None:
        self.folder, self.gate, self.goldens = folder, gate, goldens
        self.files: dict[str, File] = {}
        self.accuracy: dict[str, LossyResult] = {}
        self.held_to: dict[Artifact, Goldens] = {}
        self.report = Report(gate.reference.name, CPU, ())

    def add(
        self,
        artifact: Artifact,
        job: SourceJob,
        build: Callable[[Job, Artifact], Built],
        for_triton: bool,
    ) -> None:
        with explained(f"cannot write {artifact.name}"), progress(f"Building {artifact.name}"):
            built = build(job, artifact)
            if artifact.format is ONNX and _is_standard(job.source):
                with spilled(built.content) as saved:
                    onnx.checker.check_model(saved, full_check=True)
        goldens = self.goldens if artifact.format.any_size else {MAIN: self.goldens[MAIN]}
        runnable = built.stand_in or built.content
        if artifact.output_error:
            goldens = {MAIN: within_share(goldens[MAIN], artifact.output_error)}
        elif artifact.lossy:
            with open_engine(artifact, runnable) as run:
                goldens = {
                    k: own_golden(run, golden, job.contract) for k, golden in goldens.items()
                }
        noise = None if built.noise is None else Noise(ir.to_proto(job.model), built.noise)
        result = self.gate.verify(artifact, runnable, goldens, built.accuracy, noise=noise)
        if built.emulated:
            emulated = self.gate.verify_emulated(built.emulated, goldens)
            result = msgspec.structs.replace(result, logits=(*result.logits, emulated))
        if result.problem:
            raise MismatchError(
                f"{artifact.name} fails parity, so nothing was written: {result.problem}"
            )
        self.write({artifact.name: built.content} | built.companions)
        if for_triton and artifact.format is ONNX and artifact is not PLAIN:
            dims = Session(built.content, once=True).output_dims
            self.write(triton.repository(artifact, built.content, job.contract, dims))
        self.held_to[artifact] = goldens
        if built.accuracy:
            self.accuracy[artifact.key] = built.accuracy
        files = (*self.report.files, msgspec.structs.replace(result, seconds=0.0, sha256=None))
        self.report = msgspec.structs.replace(self.report, files=files)

    def finish(self, traced: Traced, job: SourceJob) -> Manifest:
        record = dump_record(self.goldens, self.held_to, self.gate.fingerprints or {}, job.contract)
        variant = job.model.metadata_props.get(VARIANT_KEY)
        readme = package_readme([*self.held_to], job.contract, variant is not None)
        self.write({GOLDEN: record, README: readme.encode()})
        manifest = Manifest(
            written_with=versions(),
            source=job.source.origin,
            contract=job.contract,
            variant=variant,
            architecture=msgspec.to_builtins(job.source.network.architecture),
            near_misses=tuple(traced.canonical.near_misses),
            files=self.files,
            top1=self._top1(),
            accuracy=self.accuracy,
            parity=self.report,
        )
        (self.folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        return manifest

    def _top1(self) -> float | None:
        """On the same images as the lossy files', if there are any."""
        if self.accuracy:
            return next(iter(self.accuracy.values())).float_top1
        real, contract = self.gate.real, self.gate.contract
        with suppress(PoluError):
            if real and contract.task in ("classes", "binary"):
                answers = top_classes(real.logits, contract, 1)[:, 0]
                return 100 * float((answers == contract.labels_of(real.dataset)).mean())
        return None

    def write(self, contents: dict[str, bytes]) -> None:
        for name, content in contents.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content)
            self.files[name] = File(hashlib.sha256(content).hexdigest(), len(content))

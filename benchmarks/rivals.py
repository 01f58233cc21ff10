"""Every other way to serve a network, each at its best settings."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

# OpenVINO and NNCF send no usage reports when they see these.
os.environ.update(CI="true", NNCF_CI="1")

import nncf
import numpy as np
import onnx
import onnxslim
import openvino as ov
import torch
from onnxruntime import quantization
from torch import nn

from benchmarks.networks import plain_export
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.engine import Engine
from polu_export.util.arrays import Floats, Runner

# name, precision, and a function that builds the runner
Entry = tuple[str, str, Callable[[], Runner]]


def kept(path: Path, make: Callable[[], bytes]) -> bytes:
    if not path.exists():
        path.write_bytes(make())
    return path.read_bytes()


def on_onnxruntime(
    name: str, precision: str, model: Callable[[], bytes], threads: int, batch: int
) -> Iterator[Entry]:
    yield name, precision, lambda: Session(model(), threads)
    if batch > 1:
        yield f"{name}, in chunks", precision, lambda: Engine(partial(Session, model()), threads)


@dataclass
class Rivals:
    network: nn.Module  # with PoLU written by hand
    inputs: Floats
    scratch: Path

    @cached_property
    def plain(self) -> bytes:
        return kept(self.scratch / "plain.onnx", partial(plain_export, self.network, self.inputs))

    @cached_property
    def slim(self) -> bytes:
        return onnxslim.slim(onnx.load_from_string(self.plain)).SerializeToString()

    @cached_property
    def static(self) -> bytes:
        batches = iter({"input": x[None]} for x in self.inputs)

        class Reader(quantization.CalibrationDataReader):
            def get_next(self) -> dict[str, Floats] | None:
                return next(batches, None)

        path, unsigned = self.scratch / "static.onnx", quantization.QuantType.QUInt8
        if not path.exists():
            model = onnx.load_from_string(self.plain)
            quantization.quantize_static(
                model, path, Reader(), activation_type=unsigned, per_channel=True, reduce_range=True
            )
        return path.read_bytes()

    @cached_property
    def openvino(self) -> ov.Model:
        return ov.Core().read_model(self.plain)

    @cached_property
    def nncf(self) -> ov.Model:
        if not (path := self.scratch / "nncf.xml").exists():
            data, model = nncf.Dataset([x[None] for x in self.inputs]), self.openvino.clone()
            attends = any(op.get_type_name() == "Softmax" for op in model.get_ops())
            kind = nncf.ModelType.TRANSFORMER if attends else None
            small = nncf.quantize(model, data, subset_size=len(self.inputs), model_type=kind)
            ov.save_model(small, path, compress_to_fp16=False)
        return ov.Core().read_model(path)

    def entries(self, threads: int, batch: int) -> Iterator[Entry]:
        for mode in ("eager", "TorchScript", "compile"):
            yield f"torch {mode}", "float32", lambda mode=mode: self._torch(mode, threads, batch)
        yield from on_onnxruntime("plain export", "float32", lambda: self.plain, threads, batch)
        yield from on_onnxruntime("onnxslim", "float32", lambda: self.slim, threads, batch)
        yield from on_onnxruntime("quantize_static", "int8", lambda: self.static, threads, batch)
        has_bf16 = "BF16" in ov.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        for precision in ("float32", *["bf16"] * has_bf16, "int8"):
            for mode in ("latency", *["throughput"] * (batch > 1)):
                name = f"OpenVINO {'NNCF ' * (precision == 'int8')}{precision}, {mode}"
                yield (
                    name,
                    precision,
                    lambda p=precision, m=mode: self._openvino(p, m, threads, batch),
                )

    def _torch(self, mode: str, threads: int, batch: int) -> Runner:
        torch.set_num_threads(threads)
        network = copy.deepcopy(self.network).to(memory_format=torch.channels_last)
        chunk = min(batch, 8)  # Keeps activations in cache.
        if mode == "TorchScript":
            example = torch.tensor(self.inputs[:chunk])
            network = torch.jit.optimize_for_inference(torch.jit.trace(network, example))
        elif mode == "compile":
            torch.compiler.reset()
            network = torch.compile(network, dynamic=False, options={"freezing": True})

        @torch.no_grad()
        def run(x: Floats) -> Floats:
            images = torch.from_numpy(x).contiguous(memory_format=torch.channels_last)
            return torch.cat([network(part) for part in images.split(chunk)]).numpy()

        return run

    def _openvino(self, precision: str, mode: str, threads: int, batch: int) -> Runner:
        model = (self.nncf if precision == "int8" else self.openvino).clone()
        model.reshape([batch if mode == "latency" else 1, *self.inputs.shape[1:]])
        config = {
            "PERFORMANCE_HINT": mode.upper(),
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": 1 if mode == "latency" else threads,
            "ENABLE_CPU_PINNING": False,  # It would pin this process for the others too.
        }
        if precision != "int8":
            config["INFERENCE_PRECISION_HINT"] = {"float32": "f32"}.get(precision, precision)
        elif "ONEDNN_MAX_CPU_ISA" in os.environ:  # Or its other layers would ask for bfloat16.
            config["INFERENCE_PRECISION_HINT"] = "f32"
        compiled = ov.Core().compile_model(model, "CPU", config)
        if mode == "latency":
            request = compiled.create_infer_request()
            return lambda x: request.infer(x, share_inputs=True)[0]
        queue, rows = ov.AsyncInferQueue(compiled, 2 * threads), [None] * batch
        queue.set_callback(
            lambda request, i: rows.__setitem__(i, request.get_output_tensor().data.copy())
        )

        def run(x: Floats) -> Floats:
            for i in range(len(x)):
                queue.start_async(x[i : i + 1], i)
            queue.wait_all()
            return np.concatenate(rows)

        return run

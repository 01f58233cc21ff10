"""What our integer files lose, beside NNCF's and onnxruntime's, and how far our guard is right."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

import polu_export
from polu_cli.process import quiet
from polu_export.compiler.budget import divide_data
from polu_export.data.open import DataSource
from polu_export.package.artifacts import MAX_DROP
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.loss import judge
from polu_export.runtime.timing import interleave
from polu_export.util.markdown import table


def in_chunks(run, x):
    return np.concatenate([run(x[i : i + 8]) for i in range(0, len(x), 8)])


def inputs_of(dataset, contract):
    return np.concatenate(list(dataset.batches(contract.for_pictures())))


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("source")
@click.argument("data")
@click.option("--draws", default=40, show_default=True)
@click.option("--pictures", default=200, show_default=True)
@click.option("--labelled", is_flag=True)
def guard(source: str, data: str, draws: int, pictures: int, labelled: bool) -> None:
    """Export from a few test pictures, and measure the loss on all the others.

    Real files seldom come near the budget, so each draw also judges the file with its error
    magnified up to 32 times.
    """
    dataset, gains = DataSource(data).open("test"), (1, 2, 4, 8, 16, 32)
    passed, losses = np.zeros((len(gains), draws), bool), np.full((len(gains), draws), np.nan)
    with tempfile.TemporaryDirectory() as scratch, quiet():
        plain, folder = Path(scratch, "float"), Path(scratch, "int8")
        contract = polu_export.export(source, None, plain).contract
        pixels, labels = inputs_of(dataset, contract), contract.labels_of(dataset)
        expected = polu_export.Predictor(plain).logits(pixels)
        for draw in range(draws):
            own, rest = np.split(np.random.default_rng(draw).permutation(len(pixels)), [pictures])
            given = (pixels[own], labels[own]) if labelled else pixels[own]
            try:
                polu_export.export(plain / "model.onnx", None, folder, int8=True, data=given)
            except polu_export.MismatchError:
                continue
            error = polu_export.Predictor(folder, "int8").logits(pixels) - expected
            for i, gain in enumerate(gains):
                actual, judged = expected + gain * error, rest[: pictures // 2]
                verdict = judge(actual[judged], expected[judged], contract, MAX_DROP)
                passed[i, draw] = gain == 1 or not verdict.fault
                before, after = (y[rest].argmax(1) == labels[rest] for y in (expected, actual))
                losses[i, draw] = 100 * (before.mean() - after.mean())
    print(f"Top-1 in float: {100 * np.mean(expected.argmax(1) == labels):.2f}%")
    rows = [
        [
            f"{gain}x",
            f"{np.nanmean(lost):.2f}",
            f"{np.nanmax(lost):.2f}",
            ok.sum(),
            (ok & (lost > MAX_DROP)).sum(),
        ]
        for gain, ok, lost in zip(gains, passed, losses, strict=True)
    ]
    print(table(["error", "mean loss", "largest", "passed", "passed and past the budget"], rows))


@main.command()
@click.argument("source")
@click.argument("data")
@click.option("--limit", default=10_000, help="Pictures to judge by.")
@click.option("--native/--no-native", default=True)
@click.option("--transformer", is_flag=True, help="NNCF's mode for those, and `quantize_dynamic`.")
def peers(source: str, data: str, limit: int, native: bool, transformer: bool) -> None:
    """Every tool calibrates on the same pictures, and spares no layer."""
    import nncf
    import openvino as ov
    from onnxruntime import quantization

    with tempfile.TemporaryDirectory() as scratch, quiet():
        folder = Path(scratch, "p")
        options = {"int8": True, "native": native, "data": data, "max_drop": 100}
        manifest = polu_export.export(source, None, folder, **options)
        contract, (train, test) = manifest.contract, divide_data(DataSource(data))
        some = contract.to_floats(inputs_of(train.sample(256, by_class=True), contract))
        test = test.sample(limit)
        pixels = inputs_of(test, contract)
        labels = contract.labels_of(test) if contract.task == "classes" else None
        # The others are given the plainest file that they can read.
        plain = folder / ("model.fast.onnx" if manifest.variant else "model.onnx")
        if manifest.variant:
            polu_export.export(source, None, Path(scratch, "c"), compact=True)
            plain = Path(scratch, "c", plain.name)
        kind = {"model_type": nncf.ModelType.TRANSFORMER} if transformer else {}
        model = nncf.quantize(
            ov.Core().read_model(plain),
            nncf.Dataset(list(some[:, None])),
            subset_size=len(some),
            **kind,
        )
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        compiled = ov.Core().compile_model(model, "CPU", settings)
        ov.save_model(model, Path(scratch, "nncf.xml"), compress_to_fp16=False)
        dynamic = Path(scratch, "dynamic.onnx")
        quantization.quantize_dynamic(plain, dynamic, op_types_to_quantize=["MatMul"])
        keys = ["fast", "int8", *["native-int"] * native]
        runners = {key: polu_export.Predictor(folder, key, threads=1) for key in keys}
        sizes = {key: (folder / runner.file).stat().st_size for key, runner in runners.items()}
        runners = {key: runner.logits for key, runner in runners.items()}
        runners["NNCF"], sizes["NNCF"] = (
            lambda x: compiled(x)[0],
            Path(scratch, "nncf.bin").stat().st_size,
        )
        if kind:
            runners["quantize_dynamic"] = Session(dynamic.read_bytes(), 1)
            sizes["quantize_dynamic"] = dynamic.stat().st_size
        outputs = {
            name: in_chunks(lambda p, run=run: run(contract.to_floats(p)), pixels)
            for name, run in runners.items()
        }
        times = interleave({name: partial(run, some[:1]) for name, run in runners.items()}, 2)
    rows, expected = [], outputs["fast"]
    for name, actual in outputs.items():
        found = judge(actual, expected, contract, 100, labels)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected - expected.mean(0))
        top1 = "" if found.top1 is None else f"{found.top1:.2f}"
        figures = f"{found.agreement:.2f}", f"{100 * error:.1f}", f"{found.loss:.2f}"
        rows.append(
            [
                name,
                top1,
                *figures,
                f"{sizes[name] / 1e6:.2f}",
                f"{1000 * np.median(times[name]):.2f}",
            ]
        )
    print(f"{source}, on {len(pixels)} pictures")
    print(table(["file", "top-1", "same answer", "error, %", "estimated loss", "MB", "ms"], rows))


if __name__ == "__main__":
    main()

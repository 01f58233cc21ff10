"""Families from timm, torchvision and transformers, as published and with PoLU.

Each is its family's small member with random weights, and each cell runs in a process of its own.
It needs timm and torchvision: see "Checks" in docs/architecture.md.
"""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from torch import nn

import polu_export
from benchmarks.networks import by_hand, plain_export, randomize, replace_polus
from polu_cli.process import quiet
from polu_export.api.export import export
from polu_export.data.synthetic import synthetic_inputs
from polu_export.runtime.backends.onnx import Session
from polu_export.runtime.timing import interleave
from polu_export.util.markdown import table

FAMILIES = {
    "torchvision": """alexnet densenet121 efficientnet_b0 googlenet mnasnet0_5 mobilenet_v2
        mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 swin_t""",
    "timm": """convnext_atto deit_tiny_patch16_224 dla34 ghostnet_050 lcnet_050 levit_128s
        mixer_s32_224 mobilevit_xxs pit_ti_224 poolformer_s12 resnest14d tf_efficientnet_lite0""",
    "transformers": "ConvNextV2 Dinov2 MobileNetV1 ViT",
}
_SMALL_TRANSFORMER = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3}
_CONFIGURATIONS = {
    "ConvNextV2": {"hidden_sizes": [40, 80, 160, 320], "depths": [2, 2, 6, 2]},
    "Dinov2": _SMALL_TRANSFORMER,
    "MobileNetV1": {"depth_multiplier": 0.5},
    "ViT": _SMALL_TRANSFORMER | {"intermediate_size": 768},
}
SHAPE = (3, 224, 224)
LIBRARIES = ("native", "native-int16", "native-int")


def build(library: str, name: str) -> nn.Module:
    torch.manual_seed(0)
    module = __import__(library)
    if library == "timm":
        return module.create_model(name)
    if library == "torchvision":
        return module.models.get_model(name)
    config = getattr(module, f"{name}Config")(num_labels=1000, **_CONFIGURATIONS[name])
    return getattr(module, f"{name}ForImageClassification")(config)


@torch.no_grad()
def settle_norms(network: nn.Module, x: torch.Tensor) -> nn.Module:
    """As after training. With their starting statistics, values would vanish or explode."""
    for norm in network.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            norm.train().reset_running_stats()
            norm.momentum = None
    network(x)
    return network.eval()


def settled(library: str, name: str, with_polu: bool) -> nn.Module:
    network, x = build(library, name).eval(), torch.tensor(synthetic_inputs(SHAPE))
    if with_polu:
        network = polu_export.convert(network, x[:2], keep_answers=False)
    return settle_norms(randomize(network), x)


def measure(library: str, name: str, with_polu: bool) -> list[str]:
    """The gate's verdict, the export's seconds, and the fast file's speed beside a plain export."""
    x = synthetic_inputs(SHAPE)
    with quiet(), tempfile.TemporaryDirectory() as scratch:
        try:
            network, start = settled(library, name, with_polu), time.perf_counter()
            export(network, x, folder := Path(scratch, "package"))
        except polu_export.PoluError as error:
            return [f"**{error}**", "", ""]
        seconds = f"{time.perf_counter() - start:.0f}"
        try:
            plain = Session(plain_export(replace_polus(network, by_hand), x), 1)
            plain(x[:1])
        except Exception:
            return ["passes", seconds, "plain export fails"]
        ours = Session((folder / "model.fast.onnx").read_bytes(), 1)
    times = interleave({"ours": partial(ours, x[:1]), "plain": partial(plain, x[:1])}, 0.3, 7)
    return ["passes", seconds, f"{np.median(times['plain']) / np.median(times['ours']):.2f}x"]


def measure_native(library: str, name: str) -> list[str]:
    """The gate's verdict on every library, and each one's speed beside `model.fast.onnx`."""
    x = np.concatenate([synthetic_inputs(SHAPE, seed) for seed in range(17)])
    # Random weights have no accuracy to lose.
    flags = {"native": True, "int8": True, "int16": True, "data": x, "max_drop": 100}
    flags |= {"mean": 0, "std": 1}
    with quiet(), tempfile.TemporaryDirectory() as scratch:
        try:
            export(settled(library, name, False), x, folder := Path(scratch, "package"), **flags)
        except polu_export.PoluError as error:
            return [f"**{error}**", *[""] * len(LIBRARIES)]
        files = {key: polu_export.Predictor(folder, key, threads=1) for key in ("fast", *LIBRARIES)}
        times = interleave({k: partial(file.logits, x[:1]) for k, file in files.items()}, 0.2, 5)
    return [
        "passes",
        *(f"{np.median(times['fast']) / np.median(times[k]):.1f}x" for k in LIBRARIES),
    ]


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--native", is_flag=True, help="Compile each as published, to every library.")
def main(names: tuple[str, ...], native: bool) -> None:
    header = (
        ["gate", *LIBRARIES]
        if native
        else ["as published", "s", "speed", "with PoLU", "s", "speed"]
    )
    jobs = [measure_native] if native else [partial(measure, with_polu=p) for p in (False, True)]
    print(table(["family", "library", *header], []), flush=True)
    for library, listed in FAMILIES.items():
        __import__(library)  # Once, before the forks.
        for name in (name for name in listed.split() if name in names or not names):
            cells = [name, library]
            for job in jobs:
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                    cells += pool.submit(job, library, name).result()
            print(table(cells, []).splitlines()[0], flush=True)


if __name__ == "__main__":
    main()

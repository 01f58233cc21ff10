"""Training throughput: our PoLU beside our ReLU and a hand-written PoLU in float32 eager."""

import resource
from collections.abc import Callable
from functools import partial

import click
import numpy as np
import torch

from benchmarks.networks import by_hand, replace_polus
from polu_export import NIN
from polu_export.runtime.timing import interleave
from polu_export.training.choices import from_recipe
from polu_export.training.hardware import Hardware, claim_hardware
from polu_export.training.step import Stepper
from polu_export.util.markdown import table

BATCH = 128


def steps(hardware: Hardware) -> dict[str, Callable[[], object]]:
    pixels = torch.randint(256, (BATCH, 3, 32, 32), dtype=torch.uint8, device=hardware.device)
    labels = torch.randint(10, (BATCH,), device=hardware.device)
    common = {"data": "", "classes": tuple("0123456789"), "preprocessing": "standardize"}

    def ours(activation: str, compiled: bool) -> Callable[[], object]:
        settings = from_recipe("paper", common | {"activation": activation})
        network = NIN(settings.architecture).to(hardware.device)
        stepper = Stepper(network, settings, hardware, compiled)
        return lambda: stepper.step(pixels, labels, 0.9)

    peer = replace_polus(NIN(from_recipe("paper", common).architecture), by_hand).to(
        hardware.device
    )
    optimizer = torch.optim.SGD(peer.parameters(), 1e-5, momentum=0.9)

    def by_hand_step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(peer(pixels / 255), labels).backward()
        optimizer.step()

    return {
        "PoLU": ours("polu", hardware.can_compile),
        "ReLU": ours("relu", hardware.can_compile),
        "PoLU, not compiled": ours("polu", False),
        "ReLU, not compiled": ours("relu", False),
        "torch.where PoLU, float32 eager": by_hand_step,
    }


def several_on_a_gpu(step: Callable[[], object], count: int) -> None:
    for _ in range(count):
        step()
    torch.cuda.synchronize()


@click.command(help=__doc__)
@click.option("--rounds", default=5, show_default=True)
def main(rounds: int) -> None:
    with claim_hardware() as hardware:
        jobs, count = steps(hardware), 1
        if hardware.device.type == "cuda":
            count = 20
            jobs = {name: partial(several_on_a_gpu, step, count) for name, step in jobs.items()}
        jobs["PoLU"]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        rates = {n: count * BATCH / np.median(t) for n, t in interleave(jobs, 0, rounds).items()}
    rows = [[name, f"{rate:.0f}", f"{rates['PoLU'] / rate:.2f}x"] for name, rate in rates.items()]
    print(table(["", "images/s", "our PoLU against it"], rows))
    print(f"\nPeak host memory after our PoLU's first step: {peak:.1f} GB")


if __name__ == "__main__":
    main()

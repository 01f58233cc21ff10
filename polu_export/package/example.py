"""One made-up picture with its input and its answer, on which a port can be tested."""

import io

import msgspec
import numpy as np
from PIL import Image

from polu_export.data.synthetic import synthetic_inputs
from polu_export.data.tree import EXAMPLE_INPUT as INPUT
from polu_export.data.tree import EXAMPLE_PICTURE as PICTURE
from polu_export.package.contract import Contract
from polu_export.package.manifest import EXAMPLE
from polu_export.util.arrays import Runner

OUTPUT, ANSWER = f"{EXAMPLE}output.bin", f"{EXAMPLE}json"


def example_files(contract: Contract, source: Runner) -> dict[str, bytes]:
    """There are none if the package takes no pictures."""
    if not contract.takes_pictures:
        return {}
    transform = contract.for_pictures()
    # Larger and wider than the network's, so that a port must resize and crop it rightly.
    size = transform.resize[0] * 4 // 3 + 1, transform.resize[1] * 7 // 4 + 2
    pixels = np.rint(255 * synthetic_inputs((3, *size))[0].transpose(1, 2, 0)).astype(np.uint8)
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "png")
    batch = contract.from_pixels(transform.read(pixels)[None])
    output = source(contract.decode(batch))
    answer: dict[str, object] = {
        "picture": PICTURE,
        "input": {"file": INPUT, "dtype": contract.dtype, "shape": batch.shape},
        "output": {"file": OUTPUT, "dtype": "float32", "shape": output.shape},
    }
    if contract.task != "features":
        best = int(contract.scores(output).argmax())
        chance = float(contract.probabilities(output)[0, best])
        answer |= {"index": best, "label": contract.names[best], "probability": chance}
    text = msgspec.json.format(msgspec.json.encode(answer)) + b"\n"
    return {
        PICTURE: encoded.getvalue(),
        INPUT: batch.tobytes(),
        OUTPUT: output.tobytes(),
        ANSWER: text,
    }

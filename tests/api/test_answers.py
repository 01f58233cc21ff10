"""From a picture to a label, a package answers as its source does."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import polu_export
from benchmarks.networks import randomize
from polu_export import PoLU, PoluError, Predictor
from polu_export.data import INTERPOLATIONS
from tests.helpers import CLASSES, UNIT

# The last layer, the number of outputs, the flag, and the probabilities from the output.
ENDINGS = [
    (nn.Identity(), 4, False, lambda y: y.softmax(0)),
    (nn.Softmax(1), 4, False, lambda y: y),
    (nn.LogSoftmax(1), 4, False, torch.exp),
    (nn.Sigmoid(), 4, False, lambda y: y),
    (nn.Identity(), 4, True, torch.sigmoid),
    (nn.Identity(), 1, False, lambda y: torch.cat([1 - y.sigmoid(), y.sigmoid()])),
    (nn.Sigmoid(), 1, False, lambda y: torch.cat([1 - y, y])),
]


def network_for(size, outputs, ending=None):
    layers = [nn.Conv2d(3, 4, 3, padding=1), PoLU(4, 0.8), nn.Flatten()]
    head = nn.Linear(4 * size * size, outputs)
    return randomize(nn.Sequential(*layers, head, ending or nn.Identity()), exponents=(0.8, 1))


def as_libraries_do(image, size, side, stretch, interpolation):
    scale = side / min(image.size)
    width, height = (side, side) if stretch else (int(n * scale + 1e-9) for n in image.size)
    image = image.resize((width, height), Image.Resampling[interpolation.upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    return torch.tensor(np.array(image.crop((left, top, left + size, top + size)))) / 255


@pytest.mark.parametrize("seed", range(len(ENDINGS)))
def test_random_contracts(seed, tmp_path):
    random, (ending, outputs, multi_label, chances) = np.random.default_rng(seed), ENDINGS[seed]
    torch.manual_seed(seed)
    size, stretch = int(random.integers(6, 14)), seed % 3 == 0
    side, interpolation = size + int(random.integers(0, 6)), str(random.choice(INTERPOLATIONS))
    mean, std = random.uniform(0.2, 0.6, (2, 3)).round(3)
    names = [f"class {i}" for i in random.permutation(max(2, outputs))]
    network = network_for(size, outputs, ending)
    polu_export.export(
        network,
        torch.zeros(1, 3, size, size),
        tmp_path / "p",
        **{"mean": mean, "std": std, "resize": side, "stretch": stretch},
        **{"interpolation": interpolation, "classes": names, "multi_label": multi_label},
        input="uint8" if seed % 2 else "float32",
    )
    # Exported again, it needs no flag and changes no answer.
    polu_export.export(tmp_path / "p" / "model.onnx", out_dir=tmp_path / "again")
    for shape in random.integers(5, 60, (4, 2)):
        image = Image.fromarray(random.integers(0, 256, (*shape, 3), np.uint8))
        x = (as_libraries_do(image, size, side, stretch, interpolation) - mean) / std
        expected = chances(network(x.permute(2, 0, 1)[None].float())[0]).detach().numpy()
        for folder in ("p", "again"):
            found = Predictor(tmp_path / folder).predict(image, top=4)
            assert [p.label for p in found] == [names[i] for i in np.argsort(-expected)]
            np.testing.assert_allclose(
                [p.probability for p in found], -np.sort(-expected), atol=1e-4
            )

    image.save(tmp_path / "picture.png")
    answer = by_the_readme(tmp_path / "p", tmp_path / "picture.png")
    assert answer == (found[0].label, pytest.approx(expected.max(), abs=1e-4))


def by_the_readme(package, picture):
    snippet = (package / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert snippet.index("ORT_DISABLE_TELEMETRY") < snippet.index("import onnxruntime")
    alone = "import sys; sys.modules.update(polu_export=None, torch=None, onnx=None)\n"
    command = [sys.executable, "-c", alone + snippet, picture]
    label, chance = subprocess.check_output(command, cwd=package, text=True).rsplit(" ", 1)
    return label, float(chance)


def test_an_unknown_scale_serves_tensors_and_refuses_pictures(refused, data, tmp_path):
    network, example, folder = network_for(8, 3), torch.randn(2, 3, 8, 8) * 5, tmp_path / "p"
    polu_export.export(network, example, folder)
    np.testing.assert_allclose(
        Predictor(folder).logits(example), network(example).detach(), atol=1e-4
    )
    refused("--mean 0 --std 1", "predict", folder, data / "test" / "red" / "0.png")
    refused("--mean 0 --std 1", "check", folder, "--data", data)
    with pytest.raises(PoluError, match="--mean"):
        polu_export.export(network, example, folder, int8=True, data=data)


def test_nan_is_an_error(tmp_path):
    class Root(nn.Module):
        def forward(self, x):
            return (x.mean((2, 3)) - 0.01).sqrt()

    polu_export.export(Root(), torch.zeros(1, 3, 8, 8), tmp_path / "p", **UNIT)
    with pytest.raises(PoluError, match="non-finite"):
        Predictor(tmp_path / "p").predict(Image.new("RGB", (8, 8)))


def test_classes_may_be_renamed_but_not_reordered(refused, cli, checkpoint, package, data):
    refused("would reorder", checkpoint, "--classes", ",".join(CLASSES[::-1]))
    result = cli("eval", package, "--data", data, "--classes", "Blue,Green,Red")
    assert result.out.lower() == cli("eval", package, "--data", data).out.lower()


def test_bytes_and_any_size_in_every_kind_of_file(checkpoint, model, data, tmp_path):
    formats = dict.fromkeys(["int8", "fp16", "native", "torchscript", "pt2"], True)
    options = {"input": "uint8", "dynamic_size": True, "data": data, "max_drop": 100}
    manifest = polu_export.export(checkpoint, out_dir=tmp_path / "p", **formats, **options)
    for artifact in manifest.artifacts:
        size = (29, 40) if artifact.format.any_size else (16, 16)
        x = np.random.default_rng(0).integers(0, 200, (3, *size, 3), np.uint8)
        expected = model(torch.tensor(x).permute(0, 3, 1, 2) / 255).detach().numpy()
        error = np.abs(Predictor(tmp_path / "p", artifact.key).logits(x) - expected).max()
        assert error < (0.1 if artifact.lossy else 1e-3) * np.abs(expected).max(), artifact.name
    assert len(manifest.parity.file("model.int8.onnx").logits) == 5
    assert polu_export.check(tmp_path / "p", checkpoint, native=True).passed


@pytest.mark.parametrize(
    ("shape", "options"), [((3, 8, 8), {"antialias": False, "resize": 9}), ((8, 6), {})]
)
def test_the_readme_follows_opencv_and_a_picture_of_two_axes(shape, options, tmp_path):
    pytest.importorskip("cv2")
    network = nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), 3))
    polu_export.export(network, torch.zeros(1, *shape), tmp_path / "p", **UNIT, **options)
    noise = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "picture.png")
    best = Predictor(tmp_path / "p").predict(path)[0]
    assert by_the_readme(tmp_path / "p", path) == (
        best.label,
        pytest.approx(best.probability, abs=2e-3),
    )

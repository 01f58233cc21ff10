import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from polu_export import NIN, Architecture, PoLU, PoluError, convert, save
from polu_export.models.preprocessing import Contrast, Standardize, Whiten

PIXELS = torch.randint(
    256, (3000, 3, 2, 2), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
)


def test_the_network_has_the_usual_size():
    model, sizes = NIN(Architecture(classes=("a", "b"))), []
    for module in model.modules():
        if isinstance(module, PoLU):
            module.register_forward_hook(lambda _m, _x, y: sizes.append(y.numel()))
    model(torch.rand(1, 3, 32, 32))
    assert sum(sizes) == 630_784


def test_standardize_fits_each_channel():
    step, pixels = (
        Standardize([0] * 3, [1] * 3),
        PIXELS // torch.tensor([1, 2, 3], dtype=torch.uint8)[:, None, None],
    )
    step.fit(pixels)
    np.testing.assert_allclose(step(pixels / 255).mean((0, 2, 3)), 0, atol=1e-5)
    np.testing.assert_allclose(step(pixels / 255).std((0, 2, 3)), 1, atol=1e-3)


def test_contrast_gives_norm_55():
    np.testing.assert_allclose(
        Contrast()(torch.rand(4, 3, 32, 32)).flatten(1).norm(dim=1), 55, rtol=1e-5
    )


def test_zca_shrinks_each_eigenvalue_as_defined():
    step = Whiten(12)
    step.fit(PIXELS)
    before, after = (
        np.linalg.eigvalsh(np.cov(f(PIXELS / 255).flatten(1).T, bias=True))
        for f in (Contrast(), step)
    )
    np.testing.assert_allclose(after, before / (before + 0.1), atol=1e-4)


def widths(model):
    return [len(m.exponent) for m in model.modules() if isinstance(m, PoLU)]


def test_convert_swaps_modules_in_a_copy():
    layers = [
        nn.Conv2d(3, 5, 3),
        nn.BatchNorm2d(5),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(5, 7),
        nn.ReLU(True),
    ]
    original = nn.Sequential(*layers)
    converted = convert(original, variant="mirrored")
    assert (widths(original), widths(converted), type(converted)) == ([], [5, 7], nn.Sequential)
    assert converted.training
    assert converted[2].variant == "mirrored"


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.relu = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 3, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.relu(x + self.b(self.relu(self.a(x))))
        return functional.relu(torch.cat([y, y, y], 1))


def test_convert_gives_each_use_its_own_width():
    x = torch.randn(2, 3, 4, 4)
    with pytest.raises(PoluError, match="example"):
        convert(Shared())
    converted = convert(Shared(), x)
    assert widths(converted) == [6, 3, 9]
    converted(x).sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in converted.parameters())


def test_convert_never_freezes_the_training_flag():
    class Drops(nn.Linear):
        def forward(self, x):
            return functional.dropout(super().forward(x).relu(), training=self.training)

    with pytest.raises(PoluError, match=r"self\.training"):
        convert(nn.Sequential(Drops(2, 2)), torch.ones(1, 2))


def test_save_refuses_what_load_could_not_rebuild(tmp_path):
    model = NIN(Architecture(classes=("a", "b"), width=0.05))
    model.classifier = nn.Linear(model.classifier.in_features, 5)
    with pytest.raises(PoluError, match="classifier is Linear"):
        save(model, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())

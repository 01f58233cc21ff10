"""Random changes to a batch of images whose mean has been taken off."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(images: Tensor, pad: int, trim: int = 0, flip: bool = True) -> Tensor:
    """Pad with zeros, crop at random to `trim` less than the size, and maybe mirror half."""
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * pad + trim + 1, (2, count, 1), device=device)
    rows = top + torch.arange(height - trim, device=device)
    columns = left + torch.arange(width - trim, device=device)
    if flip:
        columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(images, [pad] * 4).permute(0, 2, 3, 1)
    which = torch.arange(count, device=device)
    return padded[which[:, None, None], rows[:, :, None], columns[:, None]].permute(0, 3, 1, 2)

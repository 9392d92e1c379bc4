"""A segmentation net: a convolutional capsule layer down, one up, and a capsule per class.

The data are made up: a disc in noise.
"""

import torch
from loop import train
from torch import Tensor, nn

import fastcaps


class Segmenter(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            fastcaps.PrimaryCapsules(1, 4, 8, 5, padding=2),
            fastcaps.ConvCapsules2d(4, 8, 8, 8, 3, stride=2, padding=1),
            fastcaps.ConvTransposeCapsules2d(8, 2, 8, 8, 4, stride=2, padding=1),
        )

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return fastcaps.MarginLoss()(self(images).norm(dim=2), labels)


def make_batch(images: int = 4, side: int = 24) -> tuple[Tensor, Tensor]:
    y, x = torch.linspace(0, 1, side) - torch.rand(2, images, 1)
    inside = y[:, :, None] ** 2 + x[:, None, :] ** 2 < 0.15
    return (inside + torch.randn(inside.shape) / 2).unsqueeze(1), inside.long()


if __name__ == "__main__":
    train(Segmenter(), make_batch)

"""A text classifier: n-gram capsules are routed to classes through shared weights.

Shared weights let a text have any length. The data are made up: some of a text's words belong to
its class.
"""

import torch
from loop import train
from torch import Tensor, nn

import fastcaps

WORDS, CLASSES, PADDING = 200, 4, 0


class Classifier(nn.Module):
    def __init__(self, types: int = 4, size: int = 16) -> None:
        super().__init__()
        self.types = types
        self.words = nn.Embedding(WORDS + 1, 32, padding_idx=PADDING)
        self.ngrams = nn.Conv1d(32, types * size, 3, padding=1)
        self.classes = fastcaps.CapsuleLinear(
            types * 20, CLASSES, size, size, shared=True, leaky=True
        )

    def forward(self, text: Tensor) -> Tensor:
        """Word numbers [B, T] to class probabilities [B, CLASSES]."""
        grid = self.ngrams(self.words(text).mT).unflatten(1, (self.types, -1))
        capsules = fastcaps.FlattenCapsules()(fastcaps.squash(grid, dim=2))
        return self.classes(capsules, mask=(text != PADDING).repeat(1, self.types)).norm(dim=-1)

    def loss(self, text: Tensor, labels: Tensor) -> Tensor:
        return fastcaps.MarginLoss()(self(text), labels)


def make_batch(texts: int = 32, longest: int = 30) -> tuple[Tensor, Tensor]:
    labels, words = torch.randint(CLASSES, (texts,)), torch.randint(WORDS, (texts, longest))
    words = 1 + torch.where(
        torch.rand(words.shape) < 0.3, words % 5 * CLASSES + labels[:, None], words
    )
    padded = torch.arange(longest) >= torch.randint(longest // 3, longest + 1, (texts, 1))
    return words.masked_fill(padded, PADDING), labels


if __name__ == "__main__":
    train(Classifier(), make_batch)

"""What a training run does: the net, the learning rate and the order of the data."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from fastcaps.layers import CapsuleLinear
from fastcaps.models import CapsNet, ConvNet

ModelName = Literal["capsnet", "convnet"]
Net = CapsNet | ConvNet

MAX_SHIFT = 2
PRIMARY_DIM = 8
FULL_RATE_FAN_IN = 64


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's result. `steps`, when given, replaces `epochs`."""

    model: ModelName = "capsnet"
    width: int = 256
    iterations: int = 3
    epochs: int = 2
    steps: int | None = None
    batch_size: int = 64
    learning_rate: float = 4e-3
    bfloat16: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.width < 1 or self.width % PRIMARY_DIM:
            raise ValueError(f"width must be a multiple of {PRIMARY_DIM}, got {self.width}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be above 0 and finite, got {self.learning_rate}")

    def build(self, image_size: tuple[int, int], num_classes: int) -> Net:
        """The net before training. PyTorch's random state is left as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            if self.model == "convnet":
                return ConvNet(image_size, 1, num_classes, conv_channels=self.width)
            return CapsNet(
                image_size,
                1,
                num_classes,
                conv_channels=self.width,
                primary_capsules=self.width // PRIMARY_DIM,
                iterations=self.iterations,
            )

    def optimizer(self, net: Net) -> torch.optim.Adam:
        """Adam, where each layer's group has its "share" of the learning rate.

        Adam moves every weight about equally, so a layer that adds up more inputs needs smaller
        steps. At one rate for all, the primary capsules saturate in the first few steps.
        """
        groups = []
        for layer in net.modules():
            if parameters := list(layer.parameters(recurse=False)):
                is_routing = isinstance(layer, CapsuleLinear)
                fan_in = parameters[0].shape[-1] if is_routing else parameters[0][0].numel()
                share = math.sqrt(min(1, FULL_RATE_FAN_IN / fan_in))
                groups.append({"params": parameters, "share": share})
        # The second moment's shorter memory suits runs of a few thousand steps.
        return torch.optim.Adam(groups, self.learning_rate, (0.9, 0.99), fused=True)

    def steps_per_epoch(self, samples: int) -> int:
        return max(1, samples // self.batch_size)

    def total_steps(self, samples: int) -> int:
        return self.steps or self.epochs * self.steps_per_epoch(samples)

    def learning_rate_at(self, step: int, total: int) -> float:
        """A straight line up, for a twentieth of the run or 200 steps, and one down to zero."""
        warm_up = min(200, math.ceil(total / 20))
        rising, falling = (step + 1) / warm_up, (total - step) / (total - warm_up + 1)
        return self.learning_rate * min(rising, falling)

    def batch_at(self, step: int, samples: int) -> tuple[Tensor, Tensor]:
        """A step's samples and their shifts. The step alone decides, so resuming is exact."""
        epoch, position = divmod(step, self.steps_per_epoch(samples))
        order, shifts = _draw_epoch(self.seed, epoch, samples)
        batch = slice(position * self.batch_size, (position + 1) * self.batch_size)
        return order[batch], shifts[batch]


@lru_cache(maxsize=1)
def _draw_epoch(seed: int, epoch: int, samples: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed * 100_003 + epoch)
    order = torch.randperm(samples, generator=generator)
    return order, torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (samples, 2), generator=generator)

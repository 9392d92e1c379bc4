"""The training loop that the examples share."""

from collections.abc import Callable
from typing import Any

import torch


def train(model: Any, make_batch: Callable[[], Any], steps: int = 200) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for step in range(steps):
        loss = model.loss(*make_batch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 20 == 0:
            print(f"step {step}: loss {losses[-1]:.3f}")
    return losses

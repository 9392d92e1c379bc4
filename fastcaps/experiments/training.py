"""The training loop, and accuracy on the test images."""

import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastcaps.experiments.checkpoint import Checkpoint
from fastcaps.experiments.data import DataSet, move
from fastcaps.experiments.processes import Team, deferred_signals
from fastcaps.experiments.recipe import Net
from fastcaps.models import CapsNet, capsnet_loss

EVALUATION_BATCH = 128


@torch.no_grad()
def class_scores(net: Net, images: Tensor) -> Tensor:
    """Each class's capsule length, or a ConvNet's logits: the largest is the net's answer."""
    batches = images.split(EVALUATION_BATCH)
    if isinstance(net, CapsNet):
        return torch.cat([net.encode(batch).norm(dim=-1) for batch in batches])
    return torch.cat([net(batch) for batch in batches])


class Trainer:
    """Takes a run from where its checkpoint stands to its end. Each process has one."""

    def __init__(self, run: Checkpoint, dataset: DataSet, team: Team) -> None:
        self.run, self.dataset, self.team = run, dataset, team
        if (batch_size := min(run.recipe.batch_size, len(dataset.train))) < team.size:
            raise ValueError(f"a batch of {batch_size} is too small for {team.size} processes")
        self.total_steps = run.recipe.total_steps(len(dataset.train))
        self.net = run.build().to(team.device)
        self.optimizer = run.recipe.optimizer(self.net)
        if run.optimizer is not None:
            self.optimizer.load_state_dict(run.optimizer)

    @property
    def step(self) -> int:
        return len(self.run.losses)

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps

    def _take_step(self, module: nn.Module) -> Tensor:
        """Updates the weights, and returns this process's part of the batch's mean loss."""
        recipe, team = self.run.recipe, self.team
        index, shifts = recipe.batch_at(self.step, len(self.dataset.train))
        images, labels = self.dataset.train.take(team.share(index), team.device)
        images = move(images, team.share(shifts))
        with torch.autocast(team.device.type, torch.bfloat16, enabled=recipe.bfloat16):
            if isinstance(self.net, CapsNet):
                loss = capsnet_loss(module(images, labels), images, labels)
            else:
                loss = F.cross_entropy(module(images), labels)
        loss = loss * (len(labels) / len(index))
        self.optimizer.zero_grad()
        (loss * team.size).backward()  # DistributedDataParallel averages, and these parts add.
        for group in self.optimizer.param_groups:
            group["lr"] = group["share"] * recipe.learning_rate_at(self.step, self.total_steps)
        self.optimizer.step()
        return loss.detach()

    def save(self, path: Path | None) -> None:
        """`path` is None in the processes that do not write."""
        if not all(parameter.isfinite().all() for parameter in self.net.parameters()):
            raise self._diverged()
        self.run.model, self.run.optimizer = self.net.state_dict(), self.optimizer.state_dict()
        if path is not None:
            self.run.save(path)

    def _diverged(self) -> ValueError:
        return ValueError(
            f"training diverged at step {self.step}, and the last checkpoint was left as it is; "
            "start again with a lower --learning-rate"
        )

    def train(
        self,
        path: Path | None,
        *,
        save_every: float = 120,
        stop_after: float = math.inf,
        on_step: Callable[[], None] = lambda: None,
    ) -> bool:
        """Trains until the end, a signal or `stop_after` seconds, and saves.

        Also saves every `save_every` seconds. Returns whether a signal came.
        """
        # A local: one that outlives the process group can deadlock on gloo's threads as it dies.
        module = DistributedDataParallel(self.net) if self.team.size > 1 else self.net
        started = saved = time.monotonic()
        interrupted = late = 0.0
        with deferred_signals() as asked:
            while not (self.finished or interrupted or late):
                part = self._take_step(module)
                now = time.monotonic()
                # One sum, so that all processes stop and save at the same step.
                loss, interrupted, late, due = self.team.add_up(
                    part, asked.is_set(), now - started >= stop_after, now - saved >= save_every
                )
                if not math.isfinite(loss):
                    raise self._diverged()
                self.run.losses.append(loss)
                on_step()
                if due or interrupted or late or self.finished:
                    self.save(path)
                    saved = time.monotonic()
        return bool(interrupted)

    def test(self, on_images: Callable[[int], None] = lambda count: None) -> float:
        """The share of the test images that the net classifies rightly, in float32."""
        test, team = self.dataset.test, self.team
        correct = 0
        for index in team.share(torch.arange(len(test))).split(EVALUATION_BATCH):
            images, labels = test.take(index, team.device)
            correct += int((class_scores(self.net, images).argmax(dim=-1) == labels).sum())
            on_images(len(index) * team.size)
        return team.add_up(correct)[0] / len(test)

"""A training run on disk: one file of tensors and plain values, for `weights_only=True`."""

import dataclasses
import itertools
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastcaps.experiments import data
from fastcaps.experiments.recipe import Net, Recipe

FORMAT = "fastcaps-checkpoint"
VERSION = 1


@dataclass
class Checkpoint:
    """`losses` has one entry for each step taken, and `accuracy` is the finished net's."""

    recipe: Recipe
    image_size: tuple[int, int]
    num_classes: int
    data_location: str | None
    data_fingerprint: int
    model: dict[str, Tensor] | None = None
    optimizer: dict[str, Any] | None = None
    losses: list[float] = field(default_factory=list)
    accuracy: float | None = None

    @classmethod
    def start(cls, recipe: Recipe, dataset: data.DataSet) -> "Checkpoint":
        location = None if dataset.location is None else str(dataset.location)
        return cls(recipe, dataset.image_size, dataset.num_classes, location, dataset.fingerprint())

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        with path.open("rb") as file:
            try:
                stored = torch.load(file, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
                raise ValueError(f"{path} is cut off, damaged or no fastcaps checkpoint") from error
        if not isinstance(stored, dict) or stored.pop("format", None) != FORMAT:
            raise ValueError(f"{path} is no checkpoint of `fastcaps train`")
        if (version := stored.pop("version", None)) != VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads version {VERSION}; "
                "upgrade fastcaps"
            )
        return cls(**{**stored, "recipe": Recipe(**stored["recipe"])})

    def save(self, path: Path) -> None:
        """Replaces `path` all at once: a crash or a full disk leaves the earlier file whole."""
        stored = {"format": FORMAT, "version": VERSION, **vars(self)}
        stored["recipe"] = dataclasses.asdict(self.recipe)
        partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(stored, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def save_new(self, path: Path | None) -> Path:
        """Saves to a file that does not exist yet: `path`, or the next free one in `runs/`."""
        numbered = (Path("runs", f"{self.recipe.model}-{n}.pt") for n in itertools.count(1))
        for candidate in [path] if path else numbered:
            candidate.parent.mkdir(parents=True, exist_ok=True)
            try:
                candidate.touch(exist_ok=False)
            except FileExistsError:
                continue
            self.save(candidate)
            return candidate
        raise FileExistsError(f"{path} exists; continue it with --resume, or choose another --out")

    def build(self) -> Net:
        """The net with the stored weights, on the CPU."""
        net = self.recipe.build(self.image_size, self.num_classes)
        if self.model is not None:
            net.load_state_dict(self.model)
        return net

    def load_data(self, location: Path | None = None) -> data.DataSet:
        """The run's data set, from where it was or from the `location` that it has moved to."""
        if location is None and self.data_location is not None:
            location = Path(self.data_location)
            if not location.exists():
                raise FileNotFoundError(f"the run's data was at {location}; pass --data")
        dataset = data.load(location)
        if dataset.fingerprint() != self.data_fingerprint:
            raise ValueError(f"{location or 'MNIST'} is not the data that this run was trained on")
        return dataset

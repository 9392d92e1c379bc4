"""`fastcaps plot`."""

import enum
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from fastcaps.cli.common import (
    DataOption,
    DeviceOption,
    choose_device,
    make_console,
    make_progress,
    make_table,
    say,
)
from fastcaps.experiments.checkpoint import Checkpoint
from fastcaps.experiments.equivariance import CHANGES, Response, respond
from fastcaps.experiments.recipe import ModelName, Net
from fastcaps.models import CapsNet


class Picture(str, enum.Enum):
    couplings = "couplings"
    reconstructions = "reconstructions"
    dimensions = "dimensions"
    equivariance = "equivariance"


def _load(path: Path, model: ModelName) -> Checkpoint:
    run = Checkpoint.load(path)
    if run.recipe.model != model:
        raise ValueError(f"{path} holds a {run.recipe.model}, expected a {model}")
    return run


def _measure(nets: dict[str, Net], images: Tensor, labels: Tensor) -> list[dict[str, Response]]:
    with make_progress() as progress:
        total = len(nets) * sum(len(change.amounts) for change in CHANGES)
        task = progress.add_task("moving the images", total=total)

        def advance() -> None:
            progress.update(task, advance=1, refresh=True)

        return [
            {name: respond(net, images, labels, change, advance) for name, net in nets.items()}
            for change in CHANGES
        ]


def _print_measures(responses: list[dict[str, Response]]) -> None:
    for change, by_net in zip(CHANGES, responses, strict=True):
        table = make_table(f"{change.name}, {change.unit}", *map(str, change.amounts))
        for name, response in by_net.items():
            table.add_row(
                f"{name}, % right", *(f"{100 * share:.1f}" for share in response.accuracy)
            )
        make_console().print(table)
        for name, response in by_net.items():
            for code, values in response.codes.items():
                say(
                    f"{change.name} read linearly from the {name}'s {code} "
                    f"({values.shape[-1]} numbers): R² {response.readout(code):.2f}"
                )
        say("")


def plot(
    checkpoint: Annotated[Path, typer.Argument(help="A CapsNet from `fastcaps train`.")],
    convnet: Annotated[
        Path | None, typer.Option(help="A ConvNet's checkpoint, to compare equivariance with.")
    ] = None,
    data: DataOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The pictures' folder.", show_default="CHECKPOINT-figures")
    ] = None,
    only: Annotated[
        list[Picture] | None, typer.Option(help="Draw just this; may be repeated.")
    ] = None,
    index: Annotated[int, typer.Option(min=0, help="The test image to follow.")] = 0,
    images: Annotated[int, typer.Option(min=1, help="How many test images to measure on.")] = 500,
    device: DeviceOption = None,
) -> None:
    """Draw a trained CapsNet's couplings, reconstructions, dimensions and equivariance."""
    from fastcaps.experiments import couplings, figures

    where = choose_device(device)
    run = _load(checkpoint, "capsnet")
    test = run.load_data(data).test
    if index >= len(test):
        raise ValueError(f"--index must be below {len(test)}, the test images' count, got {index}")
    net = run.build().to(where)
    assert isinstance(net, CapsNet)
    nets: dict[str, Net] = {"CapsNet": net}
    if convnet:
        rival = _load(convnet, "convnet")
        if rival.data_fingerprint != run.data_fingerprint:
            raise ValueError(f"{convnet} and {checkpoint} were trained on different data")
        nets["ConvNet"] = rival.build().to(where)
    others = torch.arange(len(test))
    pixels, labels = test.take(
        torch.cat([others[[index]], others[others != index]])[:images], where
    )

    out = out or checkpoint.with_name(f"{checkpoint.stem}-figures")
    out.mkdir(parents=True, exist_ok=True)
    for picture in only or Picture:
        if picture is Picture.couplings:
            figure = couplings.plot_couplings(net, pixels[:1])
            figure.suptitle(f"test image {index}, of class {int(labels[0])}")
        elif picture is Picture.reconstructions:
            figure = figures.plot_reconstructions(net, pixels, labels)
        elif picture is Picture.dimensions:
            figure = figures.plot_dimensions(net, pixels[0])
        else:
            responses = _measure(nets, pixels, labels)
            _print_measures(responses)
            figure = figures.plot_equivariance(pixels[0], responses)
        path = out / f"{picture.value}.png"
        figure.savefig(path, dpi=110)
        say(f"wrote {path}")

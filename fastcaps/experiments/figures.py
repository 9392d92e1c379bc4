"""Pictures of a trained CapsNet: what it sees, what its capsules encode, and how they move."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from torch import Tensor

from fastcaps.experiments.equivariance import Response
from fastcaps.experiments.training import class_scores
from fastcaps.models import CapsNet, Decoder

_NUDGES = torch.arange(-5, 6) / 20  # the paper's


def _show(axes: Axes, images: Tensor) -> None:
    """Lays out `[rows, columns, 1, H, W]` as one picture, with a tile a unit wide."""
    rows, columns = images.shape[:2]
    tiled = images[:, :, 0].transpose(1, 2).flatten(0, 1).flatten(1).cpu().numpy()
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    aspect = images.shape[-2] / images.shape[-1]
    axes.imshow(tiled, cmap="gray_r", vmin=0, vmax=1, extent=extent, aspect=aspect)
    axes.set(xticks=[], yticks=[])


def _decoder(net: CapsNet) -> Decoder:
    if net.decoder is None:
        raise ValueError("net must have a decoder, got a CapsNet with decoder=False")
    return net.decoder


@torch.no_grad()
def plot_reconstructions(net: CapsNet, images: Tensor, labels: Tensor) -> Figure:
    """The first image of each of ten classes, then the first two that the net gets wrong."""
    firsts = [int((labels == label).nonzero()[0]) for label in labels.unique()[:10]]
    mistakes = (class_scores(net, images).argmax(dim=-1) != labels).nonzero().flatten().tolist()
    chosen = firsts + [index for index in mistakes if index not in firsts][:2]
    capsules = net.encode(images[chosen])
    redrawn, lengths = _decoder(net)(capsules), capsules.norm(dim=-1).cpu()

    figure = Figure(figsize=(0.7 + 1.1 * len(chosen), 4.4), layout="constrained")
    grid = figure.subplots(3, len(chosen), squeeze=False, sharey="row", height_ratios=[1, 1.7, 1])
    for n, (top, middle, bottom) in enumerate(grid.T):
        label, answer = int(labels[chosen[n]]), int(lengths[n].argmax())
        _show(top, images[chosen[n]][None, None])
        _show(bottom, redrawn[n][None, None])
        wrong = answer != label
        top.set_title(f"{label}, read as {answer}" if wrong else str(label), fontsize=10)
        bars = middle.barh(range(lengths.shape[1]), lengths[n].tolist(), color="silver")
        bars[answer].set_color("C3")
        bars[label].set_color("C0")
        middle.set(xlim=(0, 1), ylim=(lengths.shape[1] - 0.5, -0.5))
        middle.set_xticks([0, 0.5, 1], ["0", ".5", "1"])
        middle.yaxis.set_major_locator(MaxNLocator(12, integer=True))
        middle.tick_params(labelsize=8)
    for axes, name in zip(grid[:, 0], ("image", "capsule lengths", "redrawn"), strict=True):
        axes.set_ylabel(name)
    return figure


@torch.no_grad()
def plot_dimensions(net: CapsNet, image: Tensor) -> Figure:
    """Decodes the longest capsule of one `[1, H, W]` image, with each dimension nudged in turn."""
    capsules = net.encode(image[None])[0]
    answer, D = capsules.norm(dim=-1).argmax(), capsules.shape[-1]
    nudged = capsules.repeat(len(_NUDGES), D, 1, 1)
    nudged[:, :, answer] += (_NUDGES[:, None, None] * torch.eye(D)).to(nudged)
    redrawn = _decoder(net)(nudged.flatten(0, 1), answer.expand(len(_NUDGES) * D))

    figure = Figure(figsize=(1 + 0.5 * D, 6.3), layout="constrained")
    axes = figure.subplots()
    _show(axes, redrawn.unflatten(0, (len(_NUDGES), D)))
    axes.set_yticks(range(len(_NUDGES)), [f"{nudge:g}" for nudge in _NUDGES.tolist()])
    axes.set(xticks=range(D), xlabel=f"dimension of capsule {int(answer)}", ylabel="added to it")
    return figure


def _draw_change(figure: SubFigure, image: Tensor, responses: Mapping[str, Response]) -> None:
    change = next(iter(responses.values())).change
    amounts = change.amounts
    panels = ["score", *responses, "accuracy"]
    mosaic: Any = [["strip"] * len(panels), panels]
    axes = figure.subplot_mosaic(mosaic, height_ratios=[1, 3.2])
    _show(axes["strip"], torch.stack([change.apply(image[None], by) for by in amounts], dim=1))
    axes["strip"].set_xticks(range(len(amounts)), map(str, amounts), fontsize=8)
    for name, response in responses.items():
        is_capsule = "capsule direction" in response.codes
        score = response.scores[:, 0, response.labels[0]]
        meaning = "length" if is_capsule else "softmax"
        axes["score"].plot(amounts, score, marker=".", label=f"{name}: {meaning}")
        axes["accuracy"].plot(amounts, response.accuracy, marker=".")
        code = "capsule direction" if is_capsule else "logits"
        axes[name].plot(amounts, response.codes[code][:, 0], linewidth=1)
        axes[name].set_title(f"{name}: {code}")
    axes["score"].set(title="the true class's score", ylim=(-0.03, 1.03))
    axes["accuracy"].set(title=f"accuracy on {len(response.labels):,} images", ylim=(0, 1.03))
    axes["accuracy"].yaxis.set_major_formatter(PercentFormatter(1))
    for panel in panels:
        axes[panel].set(xlabel=f"{change.name}, {change.unit}", xticks=amounts[::2])
    # The strip leaves the corner above the first panel free.
    axes["score"].legend(loc="lower left", bbox_to_anchor=(0, 1.15), frameon=False).set_in_layout(
        False
    )


def plot_equivariance(image: Tensor, responses: Sequence[Mapping[str, Response]]) -> Figure:
    """For each change, the nets' responses by name. `image` is the first that they responded to."""
    size = (3 * (len(responses[0]) + 2), 3.9 * len(responses))
    figure = Figure(figsize=size, layout="constrained")
    for row, by_net in zip(
        figure.subfigures(len(responses), squeeze=False).flat, responses, strict=True
    ):
        _draw_change(row, image, by_net)
    return figure

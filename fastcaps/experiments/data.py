"""Labelled images in memory: from a folder or a download, and shifted for training."""

import http.client
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fastcaps.experiments import idx

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",  # noqa: E501
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",  # noqa: E501
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


@dataclass(frozen=True)
class Split:
    """`pixels` is uint8 `[N, height, width]`, and `labels` int64 `[N]`."""

    pixels: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, index: Tensor | slice, device: torch.device) -> tuple[Tensor, Tensor]:
        """Images `[B, 1, height, width]` between 0 and 1, and their labels."""
        return self.pixels[index].to(device).unsqueeze(1) / 255, self.labels[index].to(device)


@dataclass(frozen=True)
class DataSet:
    """`location` is where the user keeps the files, or None for the downloaded MNIST."""

    train: Split
    test: Split
    location: Path | None

    @property
    def image_size(self) -> tuple[int, int]:
        return self.train.pixels.shape[1], self.train.pixels.shape[2]

    @property
    def num_classes(self) -> int:
        return int(max(self.train.labels.max(), self.test.labels.max())) + 1

    def fingerprint(self) -> int:
        """Tells one training set from another, wherever and however its files are stored."""
        labels = self.train.labels.to(torch.uint8).numpy()
        return zlib.crc32(labels.data, zlib.crc32(self.train.pixels.numpy().data))


def download_mnist() -> Path:
    """Fetches whichever of MNIST's files PyTorch's cache lacks, and returns their folder."""
    folder = Path(torch.hub.get_dir()) / "fastcaps" / "mnist"
    folder.mkdir(parents=True, exist_ok=True)
    for name, sha256 in MNIST_SHA256.items():
        if not (folder / name).exists():
            try:
                torch.hub.download_url_to_file(MNIST_URL + name, str(folder / name), sha256)
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                raise OSError(
                    f"could not download {MNIST_URL + name}: {error}. "
                    "If you have MNIST's four files, pass their folder as --data"
                ) from error
    return folder


def _read_split(images: Path, labels: Path) -> Split:
    pixels, classes = idx.read(images, 3), idx.read(labels, 1)
    if len(pixels) != len(classes):
        raise ValueError(
            f"{images} holds {len(pixels):,} images, but {labels} holds {len(classes):,} labels"
        )
    if images.name.lower().startswith("emnist"):  # EMNIST stores its images column by column.
        pixels = pixels.transpose(1, 2).contiguous()
    return Split(pixels, classes.long())


def load(location: Path | None = None) -> DataSet:
    """The data set at `location`; without one, MNIST, downloaded on first use."""
    files = idx.find_files(location or download_mnist())
    train = _read_split(files["train-images"], files["train-labels"])
    test = _read_split(files["test-images"], files["test-labels"])
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise ValueError(
            f"{files['test-images']} holds images of size {list(test.pixels.shape[1:])}, "
            f"but {files['train-images']} of size {list(train.pixels.shape[1:])}"
        )
    return DataSet(train, test, location and location.absolute())


def move(images: Tensor, shift: Tensor | None = None, degrees: Tensor | None = None) -> Tensor:
    """Rotates each image anticlockwise about its centre, then shifts it; black fills in.

    `shift` is `[B, 2]` pixels, rightwards and downwards, and `degrees` is `[B]`.
    """
    B, _, H, W = images.shape
    shift = images.new_zeros(B, 2) if shift is None else shift.to(images)
    angle = images.new_zeros(B) if degrees is None else degrees.to(images).deg2rad()
    # For each output pixel, where it comes from, counted from the centre.
    x = torch.arange(W).to(images).view(1, 1, W) - (W - 1) / 2 - shift[:, 0, None, None]
    y = torch.arange(H).to(images).view(1, H, 1) - (H - 1) / 2 - shift[:, 1, None, None]
    cos, sin = angle.cos().view(B, 1, 1), angle.sin().view(B, 1, 1)
    source = torch.stack([(cos * x - sin * y) * 2 / W, (sin * x + cos * y) * 2 / H], dim=-1)
    mode = "nearest" if degrees is None else "bilinear"
    return F.grid_sample(images, source, mode=mode, align_corners=False)

"""Times a forward and backward step of each example, on the kernels and in plain PyTorch.

python bench/examples.py
"""

import statistics
import sys
from functools import partial
from pathlib import Path

import torch

import fastcaps
from fastcaps.benchmark.timing import time_interleaved

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import interests
import segmentation
import text

CASES = [
    (interests.Interests, interests.make_batch, [(64, 20), (512, 200)]),
    (text.Classifier, text.make_batch, [(32, 30), (128, 400)]),
    (segmentation.Segmenter, segmentation.make_batch, [(4, 24), (8, 96)]),
]


def step(backend, loss, batch):
    with fastcaps.use_backend(backend):
        loss(*batch).backward()


for kind, make_batch, sizes in CASES:
    for size in sizes:
        model, batch = kind(), make_batch(*size)
        steps = {
            "fastcaps": partial(step, "fused", model.loss, batch),
            "reference": partial(step, "reference", model.loss, batch),
            "compiled": partial(step, "reference", torch.compile(model.loss, dynamic=False), batch),
        }
        for warm_up in steps.values():
            warm_up()
        times = time_interleaved(steps, torch.device("cpu"), 0.5)
        cells = (f"{name} {statistics.median(each) * 1e3:.3g} ms" for name, each in times.items())
        print(kind.__name__, size, *cells, sep="\t")

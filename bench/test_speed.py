"""The cases of `fastcaps bench` for pytest-benchmark, to follow fastcaps' speed between commits.

pytest bench -k "mnist and fastcaps" --benchmark-autosave --benchmark-compare
"""

import pytest
import torch

from fastcaps.benchmark.cases import GROUPS, find_cases
from fastcaps.benchmark.contenders import Settings, prepare

CASES = find_cases([*GROUPS, "capsnet"])
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, id=f"{case.name}-{name}")
        for case in CASES
        for name in ["fastcaps", *case.baselines]
    ],
)
def test_speed(benchmark, case, name, mode, device):
    contest = prepare(case, mode, Settings(torch.device(device), compiled=False, asides=False))
    [contender] = [each for each in contest.contenders if each.name == name]

    def step():
        outcome = contender.step()
        torch.get_device_module(device).synchronize()
        return outcome

    step()
    benchmark.group = f"{case.name}, {mode}, {device}"
    outputs, gradients = benchmark(step)
    assert all(tensor.isfinite().all() for tensor in (*outputs, *gradients))

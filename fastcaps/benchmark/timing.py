"""Times any set of named calls against each other."""

import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]

ROUNDS = 15
FEWEST_ROUNDS = 3


def _time(step: Step, calls: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def time_interleaved(
    steps: Mapping[str, Step], device: torch.device, seconds: float
) -> dict[str, list[float]]:
    """Seconds a call, once for each round, of steps that have already run once.

    The steps take turns in a rotating order, so a change in the machine's speed reaches them all.
    A turn starts with a call that is not timed, because it pays for the caches and the memory that
    the step before took away. Each step runs for about `seconds`: a quick one many times a round,
    and a slow one in only some of the rounds, evenly spread.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    plans = []
    for name, step in steps.items():
        once = _time(step, 1, device)
        if (calls := int(seconds / ROUNDS / once)) > 1:
            once = _time(step, calls, device)  # One call's time is mostly cold caches.
        rounds = min(ROUNDS, max(FEWEST_ROUNDS, int(seconds / (2 * once))))
        plans.append((name, rounds, max(1, int(seconds / ROUNDS / once) - 1)))

    for turn in range(ROUNDS):
        for name, rounds, calls in plans:
            if len(times[name]) < round((turn + 1) * rounds / ROUNDS):
                steps[name]()
                times[name].append(_time(steps[name], calls, device))
        plans = plans[1:] + plans[:1]
    return times


def as_cuda_graph(step: Step) -> Step:
    """Captures `step` after a warm-up on a side stream, as PyTorch's manual prescribes."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay

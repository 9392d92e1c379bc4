"""How large to draw a routing layer's weights, so that it neither collapses nor saturates."""

import math

# Squash shrinks short vectors quadratically, so a stack lasts only if each layer lengthens them.
_INPUT_LENGTH = 0.5
_OUTPUT_LENGTH = 0.72


def _expected_length(vote: float, I: int, J: int, D: int, passes: int, over_inputs: bool) -> float:
    """A mean-field estimate of an output's length, for independent votes of length `vote`."""
    mass = 1.0 if over_inputs else I / J  # the sum of the couplings to one output
    uniform = vote * mass / math.sqrt(I)
    query = length = 0.0
    for _ in range(passes):
        # A query tilts the mean vote toward itself, by no more than the best of the rivals does.
        rivals = I if over_inputs else J
        tilt = min(vote**2 / D * query, vote * min(1.0, math.sqrt(2 * math.log(rivals) / D)))
        n = uniform + mass * tilt
        length = n**2 / (1 + n**2)
        query += length
    return length


def weight_deviation(I: int, J: int, D: int, passes: int, over_inputs: bool) -> float:
    low, high = 1e-6, 1e6
    for _ in range(30):
        vote = math.sqrt(low * high)
        if _expected_length(vote, I, J, D, passes, over_inputs) < _OUTPUT_LENGTH:
            low = vote
        else:
            high = vote
    return vote / (_INPUT_LENGTH * math.sqrt(D))

"""Adding the model-sized parts of groups' results. The actors that run this import NumPy and not PyTorch."""

from typing import Any

import numpy as np

PartialSum = dict[Any, np.ndarray]
"""Some groups' sums, by a key that says what each vector is."""


def add_in_order(*partial_sums: PartialSum) -> PartialSum:
    total: PartialSum = {}
    for partial_sum in partial_sums:
        for key, values in partial_sum.items():
            if key in total:
                total[key] += values
            else:
                total[key] = values.copy()
    return total


class SumAdder:
    """The class of the actor that adds sums on one node."""

    def add(self, *partial_sums: PartialSum) -> PartialSum:
        return add_in_order(*partial_sums)

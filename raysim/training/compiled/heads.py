"""The small matrices inside feature maps that the kernels of products and of attention take, as in kernels/heads.h."""

from typing import Any, NamedTuple

from raysim.training.compiled.graph import BLOCK, FeatureMap, pad_to_blocks
from raysim.training.compiled.memory import MapView
from raysim.training.compiled.passes import PassBuilder

# The fields of a `Heads` that is not there.
NO_HEADS = (None,) * 10


class Heads(NamedTuple):
    """Where a map has a matrix for each head. Its rows are consecutive pixels, and its columns consecutive channels."""

    rows: int
    columns: int
    channel_stride: int = 0
    """The channels from one head to the next."""
    pixel_stride: int = 0

    @classmethod
    def along_channels(cls, feature_map: FeatureMap, count: int) -> "Heads":
        """Return the layout of so many heads side by side, as queries have."""
        columns = feature_map.channels // count
        return cls(feature_map.pixels, columns, channel_stride=columns)

    @classmethod
    def along_pixels(cls, feature_map: FeatureMap, count: int) -> "Heads":
        """Return the layout of so many heads one below the other, as scores have."""
        rows = feature_map.pixels // count
        return cls(rows, feature_map.channels, pixel_stride=rows)

    @property
    def scratch_size(self) -> int:
        """The values that one head takes in scratch memory."""
        return count_matrix_values(self.rows, self.columns)

    def describe_input(self, view: MapView) -> tuple[Any, ...]:
        """Return the fields of the `Heads` for a kernel to read."""
        return view, *self, False

    def prepare_output(self, builder: PassBuilder, view: MapView, count: int, adds: bool = False) -> tuple[Any, ...]:
        """Return the fields of the `Heads` for a kernel to write or add to, and clear a map with shared blocks."""
        shares_blocks = count > 1 and self.channel_stride % BLOCK != 0
        if shares_blocks and not adds:
            builder.call("clear_map", view)
        return view, *self, adds or shares_blocks

    def prepare_gradient(self, builder: PassBuilder, feature_map: FeatureMap, count: int) -> tuple[Any, ...]:
        """Do as `prepare_output` for a map's gradient, if it needs one."""
        if not builder.needs_gradient(feature_map):
            return NO_HEADS
        gradient, accumulates = builder.claim_gradient(feature_map)
        return self.prepare_output(builder, gradient, count, accumulates)


def count_matrix_values(rows: int, columns: int) -> int:
    """Return the size of a `Matrix` in scratch memory."""
    return pad_to_blocks(rows) * pad_to_blocks(columns)

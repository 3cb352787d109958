"""From Arrow columns to arrays: uint8 pixels and float32 vectors."""

import io
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image, UnidentifiedImageError

from raysim.data.columns import is_image, is_vector
from raysim.errors import DataError

MAX_IMAGE_PIXELS = 4096 * 4096
_GREY_MODES = ("1", "L", "LA")
# Other plug-ins of Pillow's start outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


@dataclass(frozen=True)
class Place:
    """Where a batch of a column's cells comes from."""

    origin: str
    column: str
    first_row: int

    def error(self, index: int, problem: str) -> DataError:
        return DataError(f"{self.origin}, row {self.first_row + index} (from 0), column {self.column!r}: {problem}.")

    def refuse_any(self, is_bad: np.ndarray, problem: str) -> None:
        if is_bad.any():
            raise self.error(int(is_bad.argmax()), problem)

    def refuse_missing(self, cells: pa.Array) -> None:
        missing = pc.is_null(cells, nan_is_null=True).to_numpy(zero_copy_only=False)
        self.refuse_any(missing, "the value is missing")


class ColourFoundError(Exception):
    """A colour image followed grey ones, so decoding must start again in colour."""


class ColumnDecoder:
    """Decodes one column batch by batch, and holds every row to the shape of the first."""

    def __init__(self, colour: bool = False) -> None:
        self.shape: tuple[int, ...] | None = None
        self._colour = colour

    def decode(self, cells: pa.Array, place: Place) -> np.ndarray:
        place.refuse_missing(cells)
        if is_image(cells.type):
            encoded = pc.struct_field(cells, "bytes") if pa.types.is_struct(cells.type) else cells
            return np.stack([self._image(data, place, row) for row, data in enumerate(encoded.to_pylist())])
        return self._vectors(cells, place)

    def _image(self, data: bytes | None, place: Place, row: int) -> np.ndarray:
        if data is None:
            raise place.error(row, "the cell holds no image bytes")
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"{image.width}×{image.height} is over the limit of 4096×4096 pixels")
            if image.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a channel")
            if image.mode not in _GREY_MODES and not self._colour:
                if self.shape is not None:
                    raise ColourFoundError
                self._colour = True
            pixels = np.asarray(image.convert("RGB" if self._colour else "L"))
        except UnidentifiedImageError:
            raise place.error(row, "the image is unreadable") from None
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            raise place.error(row, f"the image is unreadable: {error}") from None
        pixels = pixels.transpose(2, 0, 1) if self._colour else pixels[None]
        self.shape = self.shape or pixels.shape
        if pixels.shape != self.shape:
            size, expected = ("×".join(map(str, shape[:0:-1])) for shape in (pixels.shape, self.shape))
            raise place.error(row, f"the image is {size}, but the first is {expected}")
        return pixels

    def _vectors(self, cells: pa.Array, place: Place) -> np.ndarray:
        if is_vector(cells.type):
            lengths, values = pc.list_value_length(cells).to_numpy(), cells.flatten()
        else:
            lengths, values = np.ones(len(cells), dtype=int), cells
        self.shape = self.shape or (int(lengths[0]),)
        place.refuse_any(lengths == 0, "the vector is empty")
        if len(self.shape) != 1:
            raise place.error(0, "this file holds vectors, but the first holds images")
        if (wrong := np.flatnonzero(lengths != self.shape[0])).size:
            problem = f"the vector has {lengths[wrong[0]]} values, but the first has {self.shape[0]}"
            raise place.error(int(wrong[0]), problem)
        vectors = values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(len(cells), -1)
        place.refuse_any(~np.isfinite(vectors).all(axis=1), "a value is missing or not finite")
        return vectors

"""What makes clients differ besides which examples they hold. Each change is fixed for an example."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raysim.config.data_schema import LabelNoise
from raysim.core.randomness import generator


@dataclass(frozen=True)
class InputSkew:
    clients: int
    rotation: int | None
    noise: float | None
    """The last client's deviation, in the stored pixels' units."""
    seed: int

    def apply(self, images: np.ndarray, rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
        self._turn(images, owners)
        if not self.noise:
            return images
        images = images.astype(np.float32)
        for image, row, owner in zip(images, rows.tolist(), owners.tolist(), strict=True):
            deviation = self.noise * owner / max(self.clients - 1, 1)
            image += deviation * generator(self.seed, "feature noise", row).standard_normal(image.shape, np.float32)
        return images

    def turned_masks(self, targets: np.ndarray, channels: str, size: tuple[int, ...], owners: np.ndarray) -> np.ndarray:
        """Return flat masks, turned as their images are. `channels` says whether those come `first` or `last`."""
        targets = targets.copy()
        masks = as_masks(targets, channels, size)
        # Between the numbers of two classes, interpolation would make up a third.
        holds_classes = (targets % 1 == 0).all(axis=1)
        self._turn(masks, np.where(holds_classes, owners, 0), interpolates=False)
        self._turn(masks, np.where(holds_classes, 0, owners))
        return targets

    def _turn(self, images: np.ndarray, owners: np.ndarray, interpolates: bool = True) -> None:
        if not self.rotation:
            return
        turns = owners % self.rotation
        for turn in np.unique(turns[turns > 0]):
            images[turns == turn] = _turned(images[turns == turn], 360 * int(turn) / self.rotation, interpolates)


def as_masks(targets: Any, channels: str, size: Sequence[int]) -> Any:
    """Return a view of flat targets, an array's or a tensor's, that is shaped like a batch of images."""
    if channels == "first":
        return targets.reshape(len(targets), -1, *size)
    return targets.reshape(len(targets), *size, -1).swapaxes(2, 3).swapaxes(1, 2)


def _turned(images: np.ndarray, degrees: float, interpolates: bool) -> np.ndarray:
    """Anticlockwise, within the frame."""
    if degrees % 180 == 0 or (degrees % 90 == 0 and images.shape[2] == images.shape[3]):
        return np.rot90(images, int(degrees // 90), axes=(2, 3))
    from scipy import ndimage  # slow to import

    order = 1 if interpolates else 0
    return np.asarray(ndimage.rotate(images, degrees, axes=(2, 3), reshape=False, order=order, mode="grid-constant"))


def noisy_labels(
    labels: np.ndarray, owners: np.ndarray, classes: int, noise: LabelNoise, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """And the clients that have the noise."""
    clients = int(owners[-1]) + 1
    noisy = np.sort(rng.choice(clients, max(1, round(noise.share * clients)), replace=False))
    is_changed = np.isin(owners, noisy) & (rng.random(len(labels)) < noise.rate)
    return np.where(is_changed, (labels + rng.integers(1, classes, len(labels))) % classes, labels), noisy

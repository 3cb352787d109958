"""What a stored run worked out from its data. A resume uses it again, so that no later release has to guess alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raysim.data.description import Description


@dataclass(frozen=True)
class Replay:
    reading: dict[str, Any] | None
    """How the files were read, where neither they nor the config said. None where the run did not store that."""
    description: Description
    """The encoding that was fitted: the features, the vocabulary, and the means and deviations."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Replay":
        """Return what a run's `run.json` holds of its data."""
        return cls(record.get("inferred"), Description.stored(record["data"]))

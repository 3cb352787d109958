"""What a stored run worked out from its data. A resume uses it again, so that no later release has to guess alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raysim.core.errors import DataError
from raysim.data.caching.decoded import Decoded
from raysim.data.description import Description


@dataclass(frozen=True)
class Replay:
    reading: dict[str, Any]
    """How the files were read, where neither they nor the config said. Whatever it lacks is inferred again."""
    fingerprint: str
    """That of the data which this reading gave."""
    description: Description
    """The encoding that was fitted: the features, the vocabulary, and the means and deviations."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Replay":
        """Return what a run's `run.json` holds of its data."""
        return cls(record["inferred"], record["data_fingerprint"], Description.stored(record["data"]))

    def refusal(self, data: Decoded, source: str) -> DataError:
        """Return the error for data that is not the run's, with the reason as far as it shows."""
        sentences = [f"data.source: {source} is not the data that this run began on."]
        if difference := self._difference(data):
            sentences.append(difference)
        if faults := self.reading.get("known_faults"):
            sentences.append(f"If the files are unchanged, they were misread then: {faults}")
            sentences.append("The run still opens. To train on, start a new one.")
        return DataError(" ".join(sentences))

    def _difference(self, data: Decoded) -> str | None:
        before = self.description
        if before.features and data.table:
            was_categorical = {feature.column: feature.category is not None for feature in before.features}
            for column in data.table:
                name = column["name"]
                if name not in was_categorical:
                    if not (column["numbers_rows"] or column["is_free_text"] or column["holds_dates"]):
                        return f"The run has no feature from the column {name!r}."
                elif was_categorical[name] and column["categories"] is None:
                    return f"The column {name!r} holds numbers, and the run took it for categories."
                elif not was_categorical[name] and column["categories"] is not None:
                    return f"The column {name!r} holds categories, and the run took it for numbers."
        elif len(data.parts) == 1 and data.parts[0]["kind"] != before.kind:
            return f"Its input is of the kind {data.parts[0]['kind']}, and the run took it for the kind {before.kind}."
        return None

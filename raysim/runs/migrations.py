"""The only code that knows an older stored format. It presents what was stored as the current format would have it."""

from collections.abc import Mapping
from typing import Any


def migrated_settings(settings: dict[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's `config.yaml`, with the values that its format implied."""
    if record["format_version"] < 2 and isinstance(settings.get("resources"), dict):
        settings["resources"].setdefault("fan_in", 0)
    if record["format_version"] < 4 and isinstance(settings.get("data"), dict):
        settings["data"].setdefault("reading", 1)
    if isinstance(model := settings.get("model"), dict) and model.get("trainable") == "last_layer":
        model.setdefault("reuse_features", False)
    return settings

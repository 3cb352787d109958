"""Saying which setting cures a lack of memory."""

from raysim.config.schema import Config
from raysim.core.errors import OutOfMemoryError


def out_of_memory(doing: str, setting: str, config: Config, cause: object) -> OutOfMemoryError:
    if config.resources.device == "cpu":
        other = ", or resources.workers so that fewer share a machine's memory"
    else:
        other = ", or raise resources.gpus_per_worker" * (config.resources.gpus_per_worker != 1)
    reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
    return OutOfMemoryError(f"Out of memory while {doing}. Lower {setting}{other}. The cause: {reason}")

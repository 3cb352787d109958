"""A run's metrics as TensorBoard events. They are a copy of `metrics.jsonl`, and are never read back."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raysim.runs.directory import RunDirectory
from raysim.runs.metrics import Row

_SPLITS = ("test", "validation", "train")


@contextmanager
def copying_metrics(directory: RunDirectory, wanted: bool) -> Iterator[Callable[[Row | None], None]]:
    """Yields what to call after each round, with its row if it has just been recorded."""
    if not wanted:
        yield lambda row: None
        return
    from tensorboardX import SummaryWriter  # Ray Tune's choice too

    # A resume takes rounds back, and a run's end adds to earlier ones. So each attempt writes all of them anew.
    shutil.rmtree(directory.tensorboard, ignore_errors=True)
    written: set[tuple[int, str]] = set()

    def write(row: Row | None) -> None:
        for each in [row] if row and written else directory.metrics.read():
            for name, value in each.items():
                if name != "round" and isinstance(value, int | float) and (each["round"], name) not in written:
                    writer.add_scalar(_tag(name), value, each["round"])
                    written.add((each["round"], name))

    with SummaryWriter(str(directory.tensorboard), purge_step=0, flush_secs=5) as writer:
        yield write
        write(None)


def _tag(name: str) -> str:
    """TensorBoard groups charts by what comes before a slash."""
    split, _, rest = name.partition("_")
    return f"{split}/{rest}" if split in _SPLITS and rest else f"round/{name}"

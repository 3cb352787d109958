"""The driver, the coordinator, the workers and their pools."""

import gc
import sys

# An actor's process gets here just before it imports PyTorch, a fifth of which is spent collecting garbage.
if sys.argv and sys.argv[0].endswith("default_worker.py"):
    gc.set_threshold(20_000)

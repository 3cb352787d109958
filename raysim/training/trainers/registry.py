"""The list of trainers. Code outside this package reaches them only by the name of an execution path."""

from raysim.training.model_cache import ModelCache
from raysim.training.trainers.base import Trainer
from raysim.training.trainers.chain import TrainerChain
from raysim.training.trainers.compiled import CompiledTrainer
from raysim.training.trainers.compiled_low_rank import CompiledLowRankTrainer
from raysim.training.trainers.kernels import KernelsTrainer
from raysim.training.trainers.low_rank import LowRankTrainer
from raysim.training.trainers.plain import PlainTrainer
from raysim.training.trainers.stacked import StackedTrainer
from raysim.training.trainers.vmapped import VmapTrainer

# What `resources.path: auto` tries on each type of device, fastest first.
PREFERRED: dict[str, tuple[type[Trainer], ...]] = {
    "cpu": (CompiledLowRankTrainer, LowRankTrainer, CompiledTrainer, VmapTrainer, KernelsTrainer),
    "cuda": (VmapTrainer, LowRankTrainer, StackedTrainer),
}
# The fast trainer that most networks get on each type of device. A user whose model does not get it is told why.
USUAL: dict[str, type[Trainer]] = {"cpu": CompiledTrainer, "cuda": StackedTrainer}
# The trainer that takes any model and any request, and that the others must equal.
REFERENCE = PlainTrainer
REFERENCE_PATH = REFERENCE.path
TRAINERS: dict[str, type[Trainer]] = {REFERENCE.path: REFERENCE}
TRAINERS |= {trainer.path: trainer for trainers in PREFERRED.values() for trainer in trainers}


def build_trainers(model_cache: ModelCache, path: str = REFERENCE_PATH, bf16: bool = False) -> TrainerChain:
    """Return the trainers of an execution path, ready to take requests."""
    return TrainerChain(TRAINERS[path], model_cache, bf16)


def find_memory_setting(path: str) -> str:
    """Return the config's key to lower if local training runs out of memory on this execution path."""
    return "resources.group_clients" if TRAINERS[path].steps_together else "client.batch_size"

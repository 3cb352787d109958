"""Those of timm's layers whose Python cannot be traced as it is written."""

from typing import Any

from raysim.training.compiled.layers.norms import lower_batch_norm
from raysim.training.compiled.lowering import GraphBuilder, lowers_module
from raysim.training.compiled.tensors import TracedTensor


@lowers_module("timm.layers.norm_act.BatchNormAct2d")
def lower_batch_norm_act(builder: GraphBuilder, module: Any, name: str, x: TracedTensor) -> Any:
    """This layer repeats the code of PyTorch's batch norm, and then calls two modules of its own."""
    normalized = lower_batch_norm(builder, module, name, x)
    return builder.trace_call(module.act, builder.trace_call(module.drop, normalized))

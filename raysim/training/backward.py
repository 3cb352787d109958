"""A backward pass without PyTorch's preparations, which cost as much as a tenth of a small model's step."""

import torch
from torch import Tensor


def run_backward(loss: Tensor) -> None:
    """Do as `loss.backward()`."""
    if not (type(loss) is Tensor and loss.grad_fn and loss.is_cpu and not loss.ndim and loss.is_floating_point()):
        loss.backward()  # It also says what is wrong.
        return
    torch.autograd.Variable._execution_engine.run_backward(
        (loss,),
        (torch.scalar_tensor(1, dtype=loss.dtype),),
        False,
        False,
        (),
        allow_unreachable=True,
        accumulate_grad=True,
    )

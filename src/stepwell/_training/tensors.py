"""Gives torch's tensors to the kernels as arrays."""

from typing import Any, TypeAlias

import torch

from stepwell._training.kernels.network import Floats
from stepwell._training.known import UnknownError, Watch

Parameters: TypeAlias = list[tuple[Any, Floats, Floats]]
"""Tensors, each with its array and an array for its gradients."""


class Arrays:
    """Makes arrays that are views of tensors, or copies of those that are on a GPU or have gaps.

    Attributes:
        watch: It holds until a tensor's memory moves.
    """

    def __init__(self) -> None:
        self.watch = Watch()
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def of(self, tensor: torch.Tensor) -> Floats:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UnknownError(f"there is a {type(tensor).__name__} in place of a tensor")
        if tensor.dtype is not torch.float32 or tensor.layout is not torch.strided:
            raise UnknownError(f"a tensor is {tensor.layout} and of {tensor.dtype}")
        self.watch.add_tensor(tensor)
        tensor = tensor.detach()
        if (near := tensor.cpu().contiguous()) is not tensor:
            self._copies.append((near, tensor))
        return near.numpy()

    def read(self) -> None:
        """Bring the copies up to date."""
        for near, far in self._copies:
            near.copy_(far)

    def write(self) -> None:
        """Put what the copies hold into their tensors."""
        for near, far in self._copies:
            far.copy_(near)


def tensor_of(array: Any, device: torch.device) -> torch.Tensor:
    """Return an array as a tensor on a device. On the CPU they share their memory."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device)


def hold_memory(module: Any) -> list[Any]:
    """Make the memory of a new module's parameters last for as long as the result is kept.

    torch frees a tensor's memory when it sends the tensor to another process, whatever arrays there
    are. A queue does that on a thread of its own, and so perhaps in the middle of a kernel's work.
    """
    held = []
    for tensor in module.parameters():
        is_plain = tensor.__class__ is torch.nn.Parameter and tensor.dtype is torch.float32
        if is_plain and tensor.is_cpu and not tensor.is_shared():
            held.append(tensor.detach().numpy())
            tensor.data = torch.from_numpy(held[-1])
    return held

"""Remove host operations from a forward pass, since a CUDA graph captures only device work."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
COPY_OPERATORS = (aten.to, aten._to_copy, aten.copy_, aten.type_as)


class HostSyncError(Exception):
    """The forward pass requires a device-to-host synchronization."""


class CaptureSafeMode(TorchDispatchMode):
    """Makes a forward pass safe for CUDA graph capture.

    Raises `HostSyncError` on a device-to-host synchronization, and replaces each host-to-device
    copy with a tensor cached on `device` during warm-up.

    Some models compute indices or positions on the host in every pass. Without a device-to-host
    read, those cannot depend on the image, so they can be cached. Warm-up also raises any
    `HostSyncError` before the capture starts, which matters because torch does not fully clean up
    after a failed capture.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._tensor_cache: dict[object, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        devices = {
            getattr(leaf, "device", leaf)
            for leaf in leaves
            if isinstance(leaf, Tensor | torch.device)
        }
        if self._device not in devices:
            return func(*args, **kwargs)
        inputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        writes_to_host = func._schema.is_mutable and inputs[0].device != self._device
        targets_other_device = any(
            isinstance(leaf, torch.device) and leaf != self._device for leaf in leaves
        )
        if writes_to_host or targets_other_device or _is_data_dependent(func, inputs):
            raise HostSyncError(f"the operator {func} requires a device-to-host synchronization")

        def move_to_device(tensor: Tensor) -> Tensor:
            # A host scalar is passed as a kernel argument, without a copy.
            is_kernel_argument = not tensor.ndim and func.overloadpacket not in COPY_OPERATORS
            if tensor.device == self._device or is_kernel_argument:
                return tensor
            return self._get_device_copy(tensor)

        args, kwargs = tree_map_only(Tensor, move_to_device, (args, kwargs))
        return func(*args, **kwargs)

    def _get_device_copy(self, tensor: Tensor) -> Tensor:
        content = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        key = (content, tensor.dtype, tensor.shape)
        if key not in self._tensor_cache:
            self._tensor_cache[key] = tensor.to(self._device)
        # Cloned, since the model may modify it in place.
        return self._tensor_cache[key].clone()


def _is_data_dependent(func: Any, inputs: list[Tensor]) -> bool:
    """Return whether the host must read tensor values to get the result or output shape."""
    if func is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return func in (aten.is_nonzero.default, aten.where.default) or bool(tags & set(func.tags))

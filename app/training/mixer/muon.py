"""The Muon optimizer, with Newton-Schulz iterations in fp32 on a CPU.

`torch.optim.Muon` always iterates in bf16, so its step takes almost three times as long on a CPU
without bf16 instructions.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

# Keller Jordan's quintic polynomial, which moves every singular value close to 1 in 5 iterations.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
MOMENTUM = 0.9


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum, with decoupled weight decay.

    With `half_dtype`, matrices of equal shape are orthogonalized as one batch in that dtype.
    """

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        half_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        # Not in the state dict, since a run may be resumed on another device.
        self._half_dtype = half_dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix, update in self._compute_updates(group["params"]):
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                # This scale matches the magnitude of an AdamW update.
                matrix.add_(update, alpha=-group["lr"] * 0.2 * max(matrix.shape) ** 0.5)

    def _compute_updates(self, matrices: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if self._half_dtype is None:
            for matrix in matrices:
                yield matrix, orthogonalize_matrix(self._update_momentum(matrix))
            return
        matrices_by_shape = defaultdict(list)
        for matrix in matrices:
            matrices_by_shape[matrix.shape].append(matrix)
        for batch in matrices_by_shape.values():
            directions = torch.stack([self._update_momentum(matrix) for matrix in batch])
            yield from zip(batch, orthogonalize_matrix(directions, self._half_dtype), strict=True)

    def _update_momentum(self, matrix: Any) -> Any:
        """Update the momentum buffer of `matrix`, and return the Nesterov direction."""
        momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
        momentum.lerp_(matrix.grad, 1 - MOMENTUM)
        return matrix.grad.lerp(momentum, MOMENTUM)


def orthogonalize_matrix(matrix: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Move the singular values of a matrix, or a batch of them, close to 1 by Newton-Schulz."""
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize_matrix(matrix.mT, dtype).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    add_product = torch.addmm if matrix.ndim == 2 else torch.baddbmm
    # Normalize before the cast, since small gradients would underflow in fp16.
    matrix = (matrix / (torch.linalg.matrix_norm(matrix, keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = matrix @ matrix.mT
        polynomial = add_product(gram, gram, gram, beta=b, alpha=c)
        matrix = add_product(matrix, polynomial, matrix, beta=a)
    return matrix

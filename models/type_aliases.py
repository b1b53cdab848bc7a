"""Type aliases that several packages share. This module does not import torch."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float32]
IndexArray = NDArray[np.int64]
PixelArray = NDArray[np.uint8]
# (width, height), in Pillow's order.
Size = tuple[int, int]
# (left, top, right, bottom)
Box = tuple[float, float, float, float]

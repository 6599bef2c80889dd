"""torchvision's Gaussian blur, in one pass across and one down."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional
from torchvision import transforms

from potluck._images import deferred, methods


class GaussianBlur(transforms.GaussianBlur):  # type: ignore[misc]
    """It takes torchvision's arguments and makes its draws. Pixels are within 2 levels of 255."""

    def forward(self, image: Any) -> Any:
        is_pillow = isinstance(image, Image.Image) and image.mode in ("RGB", "L")
        if not is_pillow and not isinstance(image, torch.Tensor):
            return super().forward(image)
        sigma = self.get_params(self.sigma[0], self.sigma[1])
        across, down = (_weights(size, sigma) for size in self.kernel_size)
        if not is_pillow:
            return _blurred_tensor(image, across, down)
        pixels = deferred.pixels_of(image).separable_filter(across.tolist(), down.tolist())
        blurred = methods.like(image, image.mode, pixels)
        # torchvision goes by way of a tensor, which has no `info`.
        blurred.info = {}
        return blurred


def _weights(size: int, sigma: float) -> NDArray[np.float64]:
    weights: NDArray[np.float64] = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
    weights /= weights.sum()
    return weights


def _blurred_tensor(image: torch.Tensor, *weights: NDArray[np.float64]) -> torch.Tensor:
    planes = image.reshape(-1, *image.shape[-2:])
    planes = planes if planes.is_floating_point() else planes.float()
    for line in weights:
        reach, width = len(line) // 2, planes.shape[-1]
        padded = functional.pad(planes, (reach, reach), mode="reflect")
        planes = torch.zeros_like(planes)
        for offset, weight in enumerate(line.tolist()):
            planes.add_(padded[..., offset : offset + width], alpha=weight)
        planes = planes.transpose(1, 2).contiguous()
    planes = planes if image.is_floating_point() else planes.round_()
    return planes.to(image.dtype).reshape(image.shape).as_subclass(type(image))

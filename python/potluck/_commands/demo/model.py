"""A classifier in NumPy, so that the demo needs no framework."""

from typing import Any

import numpy as np

from potluck._commands.demo.images import SIDE

_INPUTS = SIDE * SIDE * 3
_HIDDEN = 64
_MOMENTUM = 0.9


class Classifier:
    """One hidden layer, trained on cross-entropy by SGD with momentum."""

    def __init__(self, classes: int) -> None:
        draw = np.random.default_rng(0)
        self._parameters: list[Any] = [
            draw.standard_normal((_INPUTS, _HIDDEN), np.float32) / _INPUTS**0.5,
            np.zeros(_HIDDEN, np.float32),
            draw.standard_normal((_HIDDEN, classes), np.float32) / _HIDDEN**0.5,
            np.zeros(classes, np.float32),
        ]
        self._velocities = [np.zeros_like(parameter) for parameter in self._parameters]

    def step(self, images: Any, labels: Any, learning_rate: float) -> None:
        inputs, hidden, logits = self._forward(images)
        error = np.exp(logits - logits.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        error /= len(labels)
        hidden_error = (error @ self._parameters[2].T) * (hidden > 0)
        gradients = [inputs.T @ hidden_error, hidden_error.sum(0), hidden.T @ error, error.sum(0)]
        for parameter, velocity, gradient in zip(
            self._parameters, self._velocities, gradients, strict=True
        ):
            velocity *= _MOMENTUM
            velocity += gradient
            parameter -= learning_rate * velocity

    def accuracy(self, images: Any, labels: Any) -> float:
        *_, logits = self._forward(images)
        return float(np.mean(logits.argmax(axis=1) == labels))

    def _forward(self, images: Any) -> tuple[Any, Any, Any]:
        first, first_bias, second, second_bias = self._parameters
        inputs = (images.reshape(len(images), _INPUTS).astype(np.float32) - 128) / 128
        hidden = np.maximum(inputs @ first + first_bias, 0)
        return inputs, hidden, hidden @ second + second_bias

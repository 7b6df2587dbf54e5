"""RandAugment's operations (Cubuk et al., 2020), two per image at magnitude 9 of 30.

The sampler picks the operations and their signs; each loader applies them with its own library.
"""

import math

import numpy as np

GEOMETRIC = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
BLENDS = ("brightness", "color", "contrast", "sharpness")
OPERATIONS = ("identity", *GEOMETRIC, *BLENDS, "posterize", "solarize", "auto_contrast", "equalize")
PER_IMAGE = 2

MAGNITUDE = 9 / 30
BLEND_CHANGE = 0.9 * MAGNITUDE  # a blend's factor is 1 plus or minus this
POSTERIZE_BITS = 8 - round(4 * MAGNITUDE)
SOLARIZE_FROM = math.ceil(255 * (1 - MAGNITUDE))


def affine(operation: int, sign: int, size: int) -> np.ndarray:
    """The [2, 3] matrix from output to input coordinates; the identity unless the operation is geometric."""
    name, amount = OPERATIONS[operation], sign * MAGNITUDE
    linear, shift = np.eye(2), np.zeros(2)
    if name.startswith("shear"):
        linear[(0, 1) if name == "shear_x" else (1, 0)] = 0.3 * amount
    elif name.startswith("translate"):
        shift[int(name == "translate_y")] = int(150 / 331 * size * amount)
    elif name == "rotate":
        angle = math.radians(30 * amount)
        linear = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    centre = np.full(2, size / 2)
    return np.column_stack([linear, centre - linear @ centre + shift])

"""Keeping a model and a file in the same length unit."""

import numpy as np

from mlx_lattice.io import METRES_PER_UNIT, PointCloud


def unit_factors(cloud: PointCloud, unit: str, where: str, *, convert: bool) -> np.ndarray:
    """What to multiply x, y and z by to get ``unit``. A file that declares none has that unit."""
    factors = []
    for declared in cloud.units or (unit, unit):
        if declared == "degree":
            raise ValueError(f"{where} is in degrees; reproject it to a system in metres or feet.")
        if declared == unit:
            factors.append(1.0)
        elif convert and {declared, unit} <= METRES_PER_UNIT.keys():
            factors.append(METRES_PER_UNIT[declared] / METRES_PER_UNIT[unit])
        else:
            fix = "reproject it" if convert else "pass --convert-units to scale it as it is read"
            raise ValueError(
                f"{where} declares the length unit '{declared}', and "
                f"the model's unit is '{unit}'; {fix}."
            )
    return np.array([factors[0], *factors])

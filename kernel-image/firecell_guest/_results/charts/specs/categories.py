"""Values as the names that a browser would print for them."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from firecell_guest._results.charts.model import objects


def category_names(values: Any) -> npt.NDArray[Any]:
    return objects(map(_name, values))


def _name(value: Any) -> str | None:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.ndarray):
        return f"({', '.join(map(str, value))})"
    if pd.isna(value):
        return None
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)

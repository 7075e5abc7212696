"""Engines keep positions as one, three or four planes, by plane or by row. This brings them to 3 x rows."""

import numpy as np

PLANE_COUNTS = (3, 4, 1)


def three_planes(planes: np.ndarray) -> np.ndarray:
    # Of four planes, transformers fills the first with row numbers, and llama.cpp leaves the last at zero.
    planes = planes[1:] if len(planes) == 4 and planes[3].any() else planes[:3]
    return np.broadcast_to(planes, (3, planes.shape[1])).copy()


def likeliest_planes(values: np.ndarray, rows: int) -> np.ndarray | None:
    """The first `rows` rows of values in any layout, which may be padded. None if no layout has that many."""
    layouts = [planes for planes in _layouts(values.squeeze()) if planes.shape[1] >= rows]
    exact = [planes for planes in layouts if planes.shape[1] == rows]
    padded = [planes for planes in layouts if planes.shape[1] > rows]
    # Any number of values could be one padded plane, or a wrong h and w its padding.
    possible = [planes for planes in padded if (len(planes) > 1 and not exact) or _ends_in_padding(planes, rows)]
    readings = exact + [planes for planes in possible if len(planes) > 1 or not exact]
    return max((three_planes(planes[:, :rows]) for planes in readings), key=_rows_like_text, default=None)


def _layouts(values: np.ndarray) -> list[np.ndarray]:
    if values.ndim == 2:
        return [planes for planes in (values, values.T) if len(planes) in PLANE_COUNTS]
    counts = [count for count in PLANE_COUNTS if values.size % count == 0]
    return [planes for count in counts for planes in (values.reshape(count, -1), values.reshape(-1, count).T)]


def _ends_in_padding(planes: np.ndarray, rows: int) -> bool:
    """Whether each plane, past `rows`, holds one value or a count."""
    return all(any((np.diff(plane[rows:]) == step).all() for step in (0, 1)) for plane in planes)


def _rows_like_text(planes: np.ndarray) -> int:
    """Text counts up by one on all planes at once, which it does not when the layout is misread."""
    return int((np.diff(planes) == 1).all(axis=0).sum())

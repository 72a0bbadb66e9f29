"""A column of numbers in a few figures."""

from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

_BINS = 12


class Bin(BaseModel):
    up_to: int | float
    count: int


class Distribution(BaseModel):
    """Percentiles are nearest-rank, so each is a value that occurred."""

    count: int
    total: int | float
    mean: float
    mean_error: float = 0.0
    """The standard error of the mean. A session's requests count as one draw."""
    min: int | float
    p10: int | float
    p50: int | float
    p90: int | float
    p95: int | float
    p99: int | float
    max: int | float
    histogram: list[Bin]
    """Bins that widen by a constant factor, each from the one before it."""

    @classmethod
    def of(cls, column: pl.Series | None, sessions: pl.Series | None = None) -> Self | None:
        if column is None or column.null_count() == column.len():
            return None
        values = np.sort(column.drop_nulls().to_numpy())
        whole = column.dtype.is_integer()
        total = values.sum(dtype=np.int64 if whole else np.float64).item()
        ranks: dict[str, Any] = {
            f"p{percent}": values[-(-percent * values.size // 100) - 1].item()
            for percent in (10, 50, 90, 95, 99)
        }
        least, most = values[0].item(), values[-1].item()
        floor = min(max(least, 1 if whole else 0.01), most)
        edges = np.geomspace(floor, most, _BINS + 1)[1:-1] if floor > 0 else np.empty(0)
        edges = np.unique(np.append(edges.astype(values.dtype).clip(least, most), values[-1]))
        counts = np.diff(np.searchsorted(values, edges, side="right"), prepend=0)
        histogram = [
            Bin(up_to=edge, count=n) for edge, n in zip(edges.tolist(), counts.tolist(), strict=True)
        ]
        mean = total / values.size
        return cls(
            count=values.size,
            total=total,
            mean=mean,
            mean_error=_error(column, mean, sessions) / values.size,
            min=least,
            max=most,
            histogram=histogram,
            **ranks,
        )


def _error(column: pl.Series, mean: float, sessions: pl.Series | None) -> float:
    """Of the total."""
    deviation = pl.col("value").cast(pl.Float64) - mean
    if sessions is None:
        return float(column.to_frame("value").select((deviation**2).sum()).item() ** 0.5)
    rows = pl.LazyFrame({"value": column, "session": sessions.to_physical()})
    grouped = rows.drop_nulls("session").group_by("session").agg(deviation.sum())
    lone = rows.filter(pl.col("session").is_null()).select(deviation)
    both = pl.concat([grouped.select("value"), lone]).select((pl.col("value") ** 2).sum())
    return float(both.collect().item() ** 0.5)

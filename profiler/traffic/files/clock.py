"""Times from cells. Unit and day-month order are decided once a file, after all of it is read."""

import polars as pl

from profiler.traffic.files.cells import Cells
from profiler.traffic.files.source import Source

SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "d": 86_400.0}
DATE_ORDERS = ("dmy", "mdy")
_UNIX_UNITS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"), (1e9, "s"))
_NS_PER_DAY = 86_400 * 10**9
_TIMES = ("%H:%M:%S%.f%#z", "%H:%M:%S%.f", "%H:%M%#z", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p")
_CLEAR_DATES = ("%Y-%m-%d", "%d-%B-%Y", "%B-%d-%Y", "%Y%m%d")
_UNCLEAR_DATES = {"dmy": "%d-%m-%Y", "mdy": "%m-%d-%Y"}
_DATE_AND_TIME = r"^(?:[A-Z]{3,9},? )??(?<date>\d.*?|[A-Z]+\.? \d.*?)(?:(?:T|,? (?:AT )?)(?<time>\d\d?:.*))?$"


def read_times(cells: Cells) -> dict[str, pl.Series]:
    """`start_ns` where the cells are plain, else the readings that `settle_times` chooses from."""
    values = cells.values
    if values.dtype in (pl.Datetime, pl.Date):
        return {"start_ns": values.dt.epoch("ns")}
    if values.dtype.is_numeric() or not values.cast(pl.String, strict=False).str.contains(r":|\d[-/]").any():
        numbers = cells.numbers()
        if numbers.null_count() < numbers.len() or not cells.text().is_not_null().any():
            wrong = cells.text().is_not_null() & ~numbers.is_finite().fill_null(False)
            cells.refuse(wrong, "is not a time like those of the other rows.")
            return {"number": numbers}
    for layout in (f"%Y-%m-%d{mark}{time}" for mark in " T" for time in _TIMES[:2]):
        if _parse(values.head(1), layout).null_count() == 0:
            times = _parse(values, layout)
            if times.null_count() == values.null_count() and (times > 0).all():
                return {"start_ns": times}
    return _read_spelled_dates(cells)


def _read_spelled_dates(cells: Cells) -> dict[str, pl.Series]:
    text = cells.text().str.to_uppercase().str.replace_all(r"\s+", " ")
    parts = text.str.extract_groups(_DATE_AND_TIME).struct.unnest()
    date = parts["date"].str.replace_all(r"[ ./,-]+", "-").str.replace(r"(\d)(ST|ND|RD|TH)", "$1")
    date = date.str.replace(r"^(\d\d?-\w+|[A-Z]+-\d\d?)-(\d\d)$", "${1}-20${2}")
    time = parts["time"].fill_null("00:00").str.replace(",", ".").str.replace(r" ?(Z|UTC|GMT)$", "+00:00")
    stamps = date + " " + time.str.replace(r" (?:UTC|GMT)?([+-])", "$1")
    clear = _parse_any(stamps.set(date.str.contains(r"^\d\d?-\d").fill_null(False), None), _CLEAR_DATES)
    if clear.null_count() == text.null_count():
        return {"start_ns": clear}
    readings = {order: clear.fill_null(_parse_any(stamps, (day,))) for order, day in _UNCLEAR_DATES.items()}
    unread = text.is_not_null() & readings["dmy"].is_null() & readings["mdy"].is_null()
    cells.refuse(unread, "is not a time. Write it as 2025-01-31 14:05:09, or as a number.")
    return readings


def _parse_any(stamps: pl.Series, dates: tuple[str, ...]) -> pl.Series:
    times = pl.repeat(None, stamps.len(), dtype=pl.Int64, eager=True)
    for layout in (f"{date} {time}" for date in dates for time in _TIMES):
        if times.null_count() > stamps.null_count():
            times = times.fill_null(_parse(stamps, layout))
    return times


def _parse(text: pl.Series, layout: str) -> pl.Series:
    times = text.cast(pl.String).str.to_datetime(layout, time_unit="us", strict=False, cache=False)
    micros = times.dt.epoch("us")
    return micros.set((micros.abs() > 9e15).fill_null(False), None) * 1000


def settle_times(
    frame: pl.DataFrame, source: Source, unit: str | None, usual_unit: str | None, date_order: str | None
) -> pl.DataFrame:
    """Leaves only `start_ns`. Needs the column `line`."""
    readings = [frame["start_ns"]] if "start_ns" in frame else []
    if "dmy" in frame:
        readings.append(frame[date_order or _date_order(frame, source)])
    if "number" in frame and frame["number"].is_not_null().any():
        if readings:
            line = frame["line"][frame["number"].is_not_null().arg_true()[0]]
            raise source.error("the time is a number here and a date in other rows.", line)
        readings.append(_nanoseconds(frame, source, unit, usual_unit))
    frame = frame.drop("number", *DATE_ORDERS, strict=False)
    return frame.with_columns(start_ns=pl.coalesce(readings)) if readings else frame


def _nanoseconds(frame: pl.DataFrame, source: Source, unit: str | None, usual: str | None) -> pl.Series:
    numbers = frame["number"]
    least = frame.select(pl.col("number").min()).item()
    unit = unit or next((name for bound, name in _UNIX_UNITS if least >= bound), usual)
    if unit is None:
        raise source.error(f"the time {least:g} has no clear unit. Give --time-unit.", frame["line"][0])
    micros = (numbers * (SECONDS_PER_UNIT[unit] * 1e6)).round()
    if (far := (micros > 9e15) | (micros < -1e14)).any():
        row = far.arg_true()[0]
        cause = (
            f"the time {numbers[row]:g} is out of range in the unit {unit}. Check it, or give --time-unit."
        )
        raise source.error(cause, frame["line"][row])
    return micros.cast(pl.Int64) * 1000


def _date_order(frame: pl.DataFrame, source: Source) -> str:
    dated = frame.filter(pl.any_horizontal(pl.col(*DATE_ORDERS).is_not_null()))
    possible = [order for order in DATE_ORDERS if not dated[order].has_nulls()]
    if not possible:
        line = max(dated["line"][dated[order].is_null().arg_true()[0]] for order in DATE_ORDERS)
        raise source.error("some dates put the day first and others the month.", line)
    shift = (dated["dmy"] - dated["mdy"]) // _NS_PER_DAY
    # Within one day both orders give the same gaps between requests, which is all that is used.
    if len(possible) == 2 and shift.n_unique() > 1:
        line = dated["line"][(shift != 0).arg_true()[0]]
        raise source.error("the date may put the day or the month first. Give --date-order dmy or mdy.", line)
    return possible[0]

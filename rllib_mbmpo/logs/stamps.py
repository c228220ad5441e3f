"""Turns the cells of a time column into seconds."""

import re
import warnings
from collections.abc import Collection

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from rllib_mbmpo.config.sources import SECONDS, Source
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs.cells import TEXT

DAY, SERIAL_EPOCH = SECONDS["days"], 25_569  # A spreadsheet's number for 1970-01-01.
BLOCK, SAMPLE, MOST_ODD = 500_000, 2_000, 20_000
CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?"
ZONES = {"BST": 1, "CET": 1, "MEZ": 1, "WEST": 1, "CEST": 2, "MESZ": 2, "EET": 2, "EEST": 3}
ZONES |= {"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
ZONES |= {"UTC": 0, "GMT": 0, "WET": 0, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
ZONE = r" [A-Z]{3,5}$"
REWRITES = {
    "[\\s\xa0\u202f]+": " ",
    r"^[ ']+| +$": "",
    r"(:\d\d),(\d)|(:\d\d:\d\d):(\d{3})": r"\1\3.\2\4",
    r"(\d) ?\(?(?:GMT|UTC)([+-])(\d\d?):?(\d\d)?\)?": r"\1 \2#\3:\4#",  # As in GMT+2.
    r"#(\d):": r"#0\1:",
    r":#": ":00",
    r"#|([+-]\d\d:?\d\d) \(?[A-Z][A-Za-z ]+\)?$": r"\1",  # An offset says all that letters would.
    r"(:\d\d) ?\(?([A-Z]{3,5})\)?( \d{4})?$": r"\1\3 \2",  # A zone's letters go last.
    # A year of two digits, or none. The @ stands for 20, which cannot follow a group's number.
    r"^(\d{1,2}[-/. ]\w+[-/. ])(\d\d)( |$)": r"\1@\2\3",
    r"^([A-Za-z]+ \d{1,2}|\d{1,2}[ -][A-Za-z]+|\d{1,2}[-/.]\d{1,2})\.?,? (\d+:)": r"\1 @00 \2",
    r"^(\d+([-/.])\d+) @": r"\1\2@",
    "@": "20",
}


def read_stamps(cells: pd.Series, source: Source) -> tuple[list[np.ndarray], bool]:
    """Returns each way to read the cells, with NaN where it fails; and whether those are seconds."""
    if cells.dtype.kind == "m":
        return [cells.dt.total_seconds().to_numpy()], True
    if cells.dtype.kind == "M":
        return [_parsed(cells)], True
    if source.time_format:
        texts = cells.astype(TEXT).str.strip()
        try:
            return [_in_formats(texts, [source.time_format])], True
        except (ValueError, re.error) as error:
            raise InputError(f"The time_format {source.time_format!r} is wrong: {error}") from None
    sample = cells.iloc[:: 1 + len(cells) // SAMPLE].astype(TEXT).dropna().str.strip()
    is_number = sample.str.fullmatch(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")
    if (is_number & ~sample.str.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d{7}")).sum() > len(sample) / 2:
        numbers = cells if cells.dtype.kind in "iuf" else cells.astype(TEXT).str.replace(",", ".")
        numbers = pd.to_numeric(numbers, errors="coerce").to_numpy(float, na_value=np.nan)
        return _counted(numbers, source)
    prefix = "2000-01-01 " if sample.str.fullmatch(CLOCK).sum() > len(sample) / 2 else ""
    readings = []
    for dayfirst, formats in _formats(_rewritten(prefix + sample)[0], source.dayfirst).items():
        blocks = (
            prefix + cells.iloc[i : i + BLOCK].astype(TEXT) for i in range(0, len(cells), BLOCK)
        )
        seconds = np.concatenate([np.zeros(0), *(_dates(b, formats, dayfirst) for b in blocks)])
        if prefix:  # With no date, only the file's order shows midnight.
            seconds[~np.isnan(seconds)] = np.unwrap(seconds[~np.isnan(seconds)], period=DAY)
        readings.append(seconds)
    return readings, True


def _counted(numbers: np.ndarray, source: Source) -> tuple[list[np.ndarray], bool]:
    """Reads plain numbers. Without a `time_unit`, only a Unix time or a serial date shows its own."""
    known, unit = np.unique(numbers[~np.isnan(numbers)][:BLOCK]), source.time_unit
    if unit is None and len(known) > 1:
        step = np.median(np.diff(known))
        is_fraction = step < 0.3 and abs(float(f"{step:.2g}") / step - 1) > 1e-3  # As 1/1440 is.
        ranges = {"s": (1e9, 4e9), "ms": (1e12, 4e12), "days": (2e4, 8e4 * is_fraction)}
        ranges |= {"us": (1e15, 4e15), "ns": (1e18, 4e18)}
        unit = next((k for k, (a, b) in ranges.items() if a < known[0] < known[-1] < b), None)
    if unit is None:
        return [numbers], False
    serial = ((numbers - SERIAL_EPOCH) * DAY).round(2)
    return [serial if unit == "days" else numbers * SECONDS[unit]], True


def _rewritten(texts: pd.Series) -> tuple[pd.Series, np.ndarray]:
    """Returns `texts` as pandas reads them, and the seconds to add for their zones and for 24:00."""
    for pattern, plain in REWRITES.items():
        texts = texts.str.replace(pattern, plain, regex=True)
    added = DAY * texts.str.contains("[ T]24:00").to_numpy(float)
    for zone in texts[texts.str.contains(ZONE)].str.replace(r".* ", " ", regex=True).unique():
        added -= 3600 * ZONES.get(zone[1:], 0) * texts.str.endswith(zone).to_numpy(float)
    texts = texts.str.replace(" 24:00", " 00:00").str.replace("T24:00", "T00:00")
    return texts.str.replace(ZONE, "", regex=True), added


def _formats(sample: pd.Series, dayfirst: bool | None) -> dict[bool, set[str]]:
    """Returns the formats that pandas finds, for each order of day and month that reads the most."""
    found: dict[bool, set[str]] = {False: set(), True: set()}
    with warnings.catch_warnings(action="ignore"):
        for text in sample.iloc[:: 1 + len(sample) // 20]:
            for order, formats in found.items():
                leads = order and not re.match(r"\d{4}", text)
                guess = guess_datetime_format(text.replace("PM", "AM"), leads)
                formats |= {"ISO8601"} if re.match(r"\d{4}-", text) else set()
                # Asked about a day past the twelfth, pandas overrules the order.
                if guess and not re.match("%m.%d" if order else "%d.%m", guess):
                    formats.add(guess)
    if dayfirst is None and not sample.str.match(r"\d{1,2}[-/]\d{1,2}[-/ ]").any():
        dayfirst = bool(sample.str.match(r"\d{1,2}\.").any())  # Dates with dots have the day first.
    if dayfirst is not None:
        return {dayfirst: found[dayfirst]}
    misses = {order: np.isnan(_in_formats(sample, f)).sum() for order, f in found.items()}
    return {order: found[order] for order in found if misses[order] == min(misses.values())}


def _dates(cells: pd.Series, formats: set[str], dayfirst: bool) -> np.ndarray:
    codes, distinct = cells.fillna("").factorize()
    plain = _in_formats(pd.Series(distinct), formats)
    texts, added = _rewritten(pd.Series(distinct[np.isnan(plain)]))
    seconds = _in_formats(texts, formats)
    # Such as a midnight without its time, or a whole second without its fraction.
    odd = np.flatnonzero(np.isnan(seconds) & texts.str.contains(r"\d.*\d{4}|\d{4}.*\d"))
    odd = odd[: MOST_ODD if formats else None]
    with warnings.catch_warnings(action="ignore"):
        seconds[odd] = _parsed(texts.iloc[odd], format="mixed", dayfirst=dayfirst)
    plain[np.isnan(plain)] = seconds + added
    return np.asarray(plain[codes])


def _in_formats(texts: pd.Series, formats: Collection[str]) -> np.ndarray:
    seconds = np.full(len(texts), np.nan)
    for form in sorted(formats, key=lambda form: (form != "ISO8601", form)):
        left = np.isnan(seconds)
        seconds[left] = _parsed(texts[left], format=form)
    return seconds


def _parsed(cells: pd.Series, **options: object) -> np.ndarray:
    stamps = pd.to_datetime(cells, utc=True, errors="coerce", **options)
    return np.array((stamps - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), dtype=np.float64)

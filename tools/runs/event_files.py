"""Reads TensorBoard event files with vectorized operations. TensorBoard's own reader takes a minute on a long run.

A file is a sequence of records: a length (8 bytes), its checksum (4), an Event message, and the message's checksum (4).
The message of a scalar is, byte by byte:

    09, the time (8) | 10, the step (a varint), unless that is 0 | ... 0a, the tag's size, the tag | 15, the value (4)
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

EVENT_FILES = "events.out.tfevents.*"
HEADER_BYTES, FOOTER_BYTES = 12, 4
TIME_KEY, STEP_KEY, VALUE_KEY = 0x09, 0x10, 0x15
START_SUFFIX = Event(session_log=SessionLog(status=SessionLog.START)).SerializeToString()  # marks a resume
MAX_START_BYTES = 24
MIN_FILE_BYTES = 60  # a shorter file has no scalar after the event that names the format
CHECKSUM_MASK = 0xA282EAD8
ZERO_REMAINDER = 0xFFFFFFFF  # CRC-32C inverts the remainder


@dataclass
class EventFile:
    scalars: dict[str, np.ndarray]  # tag -> rows of (step, wall time, value)
    start_time: float  # the wall time of the first event
    first_step: int = 0  # supersedes what earlier files logged from this step on
    hyperparameters: str = ""  # the text logged under that tag
    is_truncated: bool = False  # the file ends inside a record, as after a kill


def view_at_every_offset(data: np.ndarray, dtype: str) -> np.ndarray:
    """Item i of the result is the unaligned value that starts at byte i of `data`."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    return np.ndarray(count, dtype, data, strides=(1,))


def read_at_offsets(data: np.ndarray, offsets: np.ndarray, dtype: str) -> np.ndarray:
    return view_at_every_offset(data, dtype)[offsets]


def read_checksums(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the CRC-32C values at `offsets`. The format stores them rotated, with a constant added."""
    rotated = read_at_offsets(data, offsets, "<u4") - np.uint32(CHECKSUM_MASK)
    return rotated << 15 | rotated >> 17


def map_lengths(function: Callable[[int], int], lengths: np.ndarray) -> np.ndarray:
    """Apply `function` to each length. A file has few distinct lengths, and each takes one call."""
    unique_lengths = np.unique_counts(lengths.astype(np.uint32)).values  # this sorts, and so beats np.unique
    results = np.array([function(length) for length in unique_lengths.tolist()], np.uint32)
    return results[unique_lengths.searchsorted(lengths)]


def find_messages(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and length of each complete message: wherever TIME_KEY follows a length and its checksum."""
    starts = np.flatnonzero(data[HEADER_BYTES:] == TIME_KEY) + HEADER_BYTES
    lengths = read_at_offsets(data, starts - HEADER_BYTES, "<i8")
    in_bounds = (lengths > 0) & (lengths < 2**31) & (lengths <= len(data) - FOOTER_BYTES - starts)
    starts, lengths = starts[in_bounds], lengths[in_bounds]
    expected = map_lengths(lambda length: google_crc32c.value(length.to_bytes(8, "little")), lengths)
    is_valid = read_checksums(data, starts - 4) == expected
    return starts[is_valid], lengths[is_valid]


def verify_checksums(data: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> bool:
    """Return whether the messages of a file's contiguous records match their checksums.

    A long run has too many records for a call each, so one CRC covers the file. A message followed by its
    remainder is a multiple of the CRC polynomial, and so is any sequence of such records with zeros between them.
    An error is weighted by its offset in the file, so equal errors in two records do not cancel.
    """
    ends = starts + lengths
    remainders = read_checksums(data, ends) ^ map_lengths(lambda length: google_crc32c.value(bytes(length)), lengths)

    records = data[: ends[-1] + FOOTER_BYTES].copy()
    view_at_every_offset(records, f"S{HEADER_BYTES}")[starts - HEADER_BYTES] = b""
    view_at_every_offset(records, "<u4")[ends] = remainders
    return google_crc32c.extend(ZERO_REMAINDER, records) == ZERO_REMAINDER


def decode_varint_steps(data: np.ndarray, starts: np.ndarray) -> np.ndarray:
    steps, has_continuation = np.zeros(len(starts), np.int64), data[starts + 9] == STEP_KEY
    for byte_index in range(9):
        byte = data.take(starts + 10 + byte_index, mode="clip") * has_continuation
        steps |= (byte & 0x7F).astype(np.int64) << 7 * byte_index
        if not (has_continuation := byte > 0x7F).any():
            break
    return steps


def read_scalars(data: np.ndarray, starts: np.ndarray, ends: np.ndarray, tags: Iterable[str]) -> dict[str, np.ndarray]:
    scalars, last_words = {}, read_at_offsets(data, ends - 12, "<u8")
    for tag in tags:
        suffix = Summary.Value(tag=tag, simple_value=0).SerializeToString()[:-4]  # the bytes before the value
        shift = 8 * max(8 - len(suffix), 0)
        candidates = np.flatnonzero((last_words >> shift if shift else last_words) == int.from_bytes(suffix[::-1][:8]))
        candidates = candidates[ends[candidates] - starts[candidates] > len(suffix)]
        if not len(candidates):
            continue
        found = candidates[read_at_offsets(data, ends[candidates] - 4 - len(suffix), f"S{len(suffix)}") == suffix]
        if len(found):
            times = read_at_offsets(data, starts[found] + 1, "<f8")
            values = read_at_offsets(data, ends[found] - 4, "<f4")
            scalars[tag] = np.column_stack([decode_varint_steps(data, starts[found]), times, values])
    return scalars


def read_event_file(path: Path, tags: Iterable[str]) -> EventFile:
    """Read the scalars under `tags`. Raise ValueError if the file is corrupt."""
    if path.stat().st_size < MIN_FILE_BYTES:
        return EventFile({}, start_time=0)
    data = np.asarray(np.memmap(path, mode="r"))
    starts, lengths = find_messages(data)
    ends = starts + lengths
    is_contiguous = len(starts) and np.array_equal(starts - HEADER_BYTES, np.append(0, ends[:-1] + FOOTER_BYTES))
    if not (is_contiguous and verify_checksums(data, starts, lengths)):
        raise ValueError(f"checksum mismatch in {path.name}")

    is_scalar = data[ends - 5] == VALUE_KEY
    file = EventFile(
        read_scalars(data, starts[is_scalar], ends[is_scalar], tags),
        start_time=float(read_at_offsets(data, starts[0] + 1, "<f8")),
        is_truncated=bool(ends[-1] + FOOTER_BYTES < len(data)),
    )
    short = np.flatnonzero(lengths <= MAX_START_BYTES)
    for index in short[read_at_offsets(data, ends[short] - 4, "S4") == START_SUFFIX]:
        file.first_step = Event.FromString(data[starts[index] : ends[index]].tobytes()).step
    for start, end in zip(starts[~is_scalar], ends[~is_scalar], strict=True):
        message = data[start:end].tobytes()
        if b"hyperparameters/text_summary" in message[:64]:
            file.hyperparameters = Event.FromString(message).summary.value[0].tensor.string_val[0].decode()
    return file


def read_last_events(path: Path, byte_count: int) -> list[Event]:
    """Return the valid events in the last `byte_count` bytes of a file, which may still be growing."""
    data = np.fromfile(path, np.uint8, offset=max(path.stat().st_size - byte_count, 0))
    if len(data) < MIN_FILE_BYTES:
        return []

    starts, lengths = find_messages(data)
    ends = starts + lengths
    events = []
    for start, end, checksum in zip(starts, ends, read_checksums(data, ends), strict=True):
        message = data[start:end].tobytes()
        if google_crc32c.value(message) == checksum:
            events.append(Event.FromString(message))
    return events

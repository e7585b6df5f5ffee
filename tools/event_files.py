"""Reads TensorBoard event files with vectorized operations. TensorBoard's own reader takes a minute on a long run.

A file is a sequence of records: a length (8 bytes), its checksum (4), an Event message, and the message's checksum (4).
The message of a scalar is, byte by byte:

    09, the time (8) | 10, the step (a varint), unless that is 0 | ... 0a, the tag's size, the tag | 15, the value (4)
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c, masked_crc32c

EVENT_FILES = "events.out.tfevents.*"
HEADER_BYTES, FOOTER_BYTES = 12, 4
TIME_KEY, STEP_KEY, VALUE_KEY = 0x09, 0x10, 0x15
START_SUFFIX = Event(session_log=SessionLog(status=SessionLog.START)).SerializeToString()  # marks a resume
MAX_START_BYTES = 24
MIN_FILE_BYTES = 60  # a shorter file has no scalar after the event that names the format
MAX_VERIFIED_BYTES = 1024  # longer messages are not scalars, and images would be slow to verify


@dataclass
class EventFile:
    scalars: dict[str, np.ndarray]  # tag -> rows of (step, wall time, value)
    start_time: float  # the wall time of the first event
    first_step: int = 0  # supersedes what earlier files logged from this step on
    hyperparameters: str = ""  # the text logged under that tag
    is_truncated: bool = False  # the file ends inside a record, as after a kill


def read_at_offsets(data: np.ndarray, offsets: np.ndarray, dtype: str) -> np.ndarray:
    count = len(data) - np.dtype(dtype).itemsize + 1
    return np.ndarray(count, dtype, data, strides=(1,))[offsets]


@cache
def compute_length_checksum(length: int) -> int:
    return masked_crc32c(length.to_bytes(8, "little"))


def find_messages(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset and length of each complete message: wherever TIME_KEY follows a length and its checksum."""
    starts = np.flatnonzero(data[HEADER_BYTES:] == TIME_KEY) + HEADER_BYTES
    lengths = read_at_offsets(data, starts - HEADER_BYTES, "<i8")
    in_bounds = (lengths > 0) & (lengths < 2**31) & (lengths <= len(data) - FOOTER_BYTES - starts)
    starts, lengths = starts[in_bounds], lengths[in_bounds]
    unique_lengths = np.unique_counts(lengths.astype(np.uint32)).values  # this sorts, and so beats np.unique
    expected = np.array([compute_length_checksum(length) for length in unique_lengths.tolist()], np.uint32)
    is_valid = read_at_offsets(data, starts - 4, "<u4") == expected[unique_lengths.searchsorted(lengths)]
    return starts[is_valid], lengths[is_valid]


def verify_checksums(data: np.ndarray, starts: np.ndarray, length: int) -> bool:
    """Return whether the messages at `starts`, all of one length, match their checksums.

    A CRC is linear: the XOR of an odd number of messages has the XOR of their CRCs. So one CRC verifies them all.
    """
    word_count = -(-(length + FOOTER_BYTES) // 8)  # the first word may overlap the header
    offsets = starts + (length + FOOTER_BYTES - 8 * word_count)
    words = read_at_offsets(data, offsets, f"V{8 * word_count}").view("<u8").reshape(-1, word_count)
    xor_words = np.array([np.bitwise_xor.reduce(column) for column in words.T], "<u8")
    combined = xor_words.tobytes()[-length - FOOTER_BYTES : -FOOTER_BYTES]
    rotated = words.view("<u4")[:, -1] - np.uint32(0xA282EAD8)  # checksums are stored masked
    stored = int(np.bitwise_xor.reduce(rotated << 15 | rotated >> 17))
    padding = crc32c(bytes(length)) if len(starts) % 2 == 0 else 0  # a message of zeros makes the count odd
    return crc32c(combined) == stored ^ padding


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
    short_lengths = np.flatnonzero(np.bincount(lengths[lengths <= MAX_VERIFIED_BYTES])).tolist()
    if not (is_contiguous and all(verify_checksums(data, starts[lengths == size], size) for size in short_lengths)):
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
            if masked_crc32c(message) != read_at_offsets(data, end, "<u4"):
                raise ValueError(f"checksum mismatch in {path.name}")
            file.hyperparameters = Event.FromString(message).summary.value[0].tensor.string_val[0].decode()
    return file


def read_last_events(path: Path, byte_count: int) -> list[Event]:
    """Return the valid events in the last `byte_count` bytes of a file, which may still be growing."""
    data = np.fromfile(path, np.uint8, offset=max(path.stat().st_size - byte_count, 0))
    if len(data) < MIN_FILE_BYTES:
        return []
    records = [
        (data[start : start + size].tobytes(), start + size) for start, size in np.transpose(find_messages(data))
    ]
    return [Event.FromString(body) for body, end in records if masked_crc32c(body) == read_at_offsets(data, end, "<u4")]

"""How large an input may be. Each limit is far above real use, and is checked on a header wherever there is one."""

from . import memory

LIMITS = {
    "pixels": 2**27,
    "voxels": 2**29,
    "events": 2**28,
    "pixels along a sensor's side": 2**13,
    "bytes of arrays": 2**34,
    "bytes unpacked": 2**38,
    "files": 2**23,
}
# About how much memory a decoder needs at its peak.
BYTES_EACH = {"pixels": 20, "voxels": 40, "events": 96, "bytes of arrays": 2}


def require_within(count: int, unit: str) -> None:
    """Refuse an input that is too large. In a decoding thread, also wait until there is memory for it."""
    if count > LIMITS[unit]:
        raise ValueError(f"it has {count:,} {unit}, and the limit is {LIMITS[unit]:,}")
    if unit in BYTES_EACH:
        memory.reserve(count * BYTES_EACH[unit])


def cut_short(promised_bytes: int) -> ValueError:
    """Return the error for a file that holds less than its header says. Check that before allocating the memory."""
    return ValueError(f"it is cut short: its header promises {promised_bytes:,} bytes of values")

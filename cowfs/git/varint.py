"""The variable-length integers of git's index and reftables.

Unlike LEB128, the most significant byte comes first, and each continuation adds one to the value so far.
"""


def decode(data: bytes, at: int) -> tuple[int, int]:
    """The number, and the offset after it."""
    value = -1
    for end in range(at, at + 10):
        value = (value + 1) << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    raise ValueError("an endless number")


def encode(value: int) -> bytes:
    data = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        data.append(0x80 | value & 0x7F)
    return bytes(reversed(data))

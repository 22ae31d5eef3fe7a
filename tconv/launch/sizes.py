"""Arithmetic on sizes."""

Shape = tuple[int, ...]


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def next_power_of_2(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()

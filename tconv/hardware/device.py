"""Facts about one GPU, real or named as a compile target."""

from typing import NamedTuple

from tconv.errors import ArgumentError

DEFAULT_TARGET = "sm_90"


class Device(NamedTuple):
    """What a search space and a cache key need to know. A target's `name` is its `arch`."""

    name: str
    arch: str
    sms: int
    shared_bytes: int
    warp_size: int = 32

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def has_tensor_cores(self) -> bool:
        """For Triton, whose dots are plain multiply-adds below sm_80."""
        return self.is_amd or int(self.arch.removeprefix("sm_")) >= 80


class Rates(NamedTuple):
    """Peak rates of a whole GPU, a microsecond. They serve estimates only."""

    memory_bytes: float
    instructions: float
    l1_bytes: float
    float32_multiply_adds: float
    tensor_multiply_adds: float
    """Dense, on 16-bit operands."""


def _target(
    arch: str, sms: int, shared_kb: int, ghz: float, terabytes: float, tensor_tflops: float, lanes: int = 128
) -> tuple[Device, Rates]:
    """`lanes` is an SM's float32 multiply-adds a clock. Each issues 128 thread instructions."""
    clocks = sms * ghz * 1e3
    device = Device(arch, arch, sms, shared_kb * 1024, 64 if arch.startswith("gfx") else 32)
    return device, Rates(terabytes * 1e6, clocks * 128, clocks * 128, clocks * lanes, tensor_tflops * 1e6 / 2)


_TARGETS = {
    device.arch: (device, peak)
    for device, peak in (
        _target("sm_80", 108, 163, 1.41, 2.0, 312, lanes=64),  # A100
        _target("sm_86", 82, 99, 1.695, 0.936, 71),  # RTX 3090
        _target("sm_89", 128, 99, 2.52, 1.008, 165),  # RTX 4090
        _target("sm_90", 132, 227, 1.755, 3.0, 989),  # H100
        _target("sm_100", 148, 227, 1.965, 8.0, 2250),  # B200
        _target("sm_120", 170, 99, 2.407, 1.792, 210),  # RTX 5090
        _target("gfx942", 304, 64, 2.1, 5.3, 1307),  # MI300X
    )
}


def target(arch: str) -> Device:
    """The card that stands for an architecture when there is none to ask."""
    if arch not in _TARGETS:
        raise ArgumentError(f"target {arch!r} is not one of {', '.join(_TARGETS)}")
    return _TARGETS[arch][0]


def rates(device: Device) -> Rates:
    """A card that is no target gets the default one's: enough to rank its layers and find its spills."""
    return _TARGETS.get(device.arch, _TARGETS[DEFAULT_TARGET])[1]

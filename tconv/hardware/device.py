"""Facts about one GPU, real or named as a compile target."""

from typing import NamedTuple

from tconv.errors import ArgumentError

DEFAULT_TARGET = "sm_90"
SIMULATION_NOTE = "A simulated GPU's times come from a model. They are not timings, and say nothing of speed."


class Occupancy(NamedTuple):
    """What one SM holds at once."""

    warps: int
    programs: int
    registers: int = 2**16
    reserved_bytes: int = 1024
    """The shared memory that each program takes beyond its own."""


class DeviceInfo(NamedTuple):
    """What a search space and a cache key need to know. A target's `name` is its `arch`."""

    name: str
    arch: str
    sms: int
    shared_bytes: int
    warp_size: int
    ghz: float
    bandwidth: float
    """The memory's peak, in GB/s."""
    occupancy: Occupancy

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

    def tensor_rate(self, itemsize: int) -> float:
        """TF32 runs at half that rate, and float64 at a sixteenth or less."""
        return self.tensor_multiply_adds / {2: 1, 4: 2, 8: 16}[itemsize]


class _Target(NamedTuple):
    card: DeviceInfo
    tensor_tflops: float
    lanes: int
    """An SM's float32 multiply-adds a clock. Each issues 128 thread instructions."""


def _target(
    arch: str,
    sms: int,
    shared_kb: int,
    ghz: float,
    bandwidth: float,
    tensor_tflops: float,
    occupancy: Occupancy,
    lanes: int = 128,
) -> _Target:
    warp_size = 64 if arch.startswith("gfx") else 32
    card = DeviceInfo(arch, arch, sms, shared_kb * 1024, warp_size, ghz, bandwidth, occupancy)
    return _Target(card, tensor_tflops, lanes)


_TARGETS = {
    known.card.arch: known
    for known in (
        _target("sm_80", 108, 163, 1.41, 2000, 312, Occupancy(64, 32), lanes=64),  # A100
        _target("sm_86", 82, 99, 1.695, 936, 71, Occupancy(48, 16)),  # RTX 3090
        _target("sm_89", 128, 99, 2.52, 1008, 165, Occupancy(48, 24)),  # RTX 4090
        _target("sm_90", 132, 227, 1.755, 3000, 989, Occupancy(64, 32)),  # H100
        _target("sm_100", 148, 227, 1.965, 8000, 2250, Occupancy(64, 32)),  # B200
        _target("sm_120", 170, 99, 2.407, 1792, 210, Occupancy(48, 24)),  # RTX 5090
        _target("gfx942", 304, 64, 2.1, 5300, 1307, Occupancy(32, 32, 2**17, 0)),  # MI300X
    )
}


def target(arch: str) -> DeviceInfo:
    """The card that stands for an architecture when there is none to ask."""
    if arch not in _TARGETS:
        raise ArgumentError(f"target {arch!r} is not one of {', '.join(_TARGETS)}")
    return _TARGETS[arch].card


def nearest_target(arch: str) -> DeviceInfo:
    """For what a card does not tell of itself. An architecture that is no target gets the default one."""
    return target(arch if arch in _TARGETS else DEFAULT_TARGET)


def rates(info: DeviceInfo) -> Rates:
    """By the card's own memory, SMs and clock. What an SM does in a clock is its nearest target's."""
    card, tensor_tflops, lanes = _TARGETS[nearest_target(info.arch).arch]
    clocks = info.sms * info.ghz * 1e3
    tensor_rate = tensor_tflops * 1e6 / 2 * (clocks / (card.sms * card.ghz * 1e3))
    return Rates(info.bandwidth * 1e3, clocks * 128, clocks * 128, clocks * lanes, tensor_rate)


def is_simulated(name: str) -> bool:
    """Whether a card's name is that of tools/cudasim, whose times are a model."""
    return name.startswith("Simulated ")


def simulation_notes(*names: str) -> list[str]:
    """What must be said wherever the times of these cards are shown."""
    return [SIMULATION_NOTE] if any(map(is_simulated, names)) else []

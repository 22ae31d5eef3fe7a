"""Lower bounds on time, from compiled code and a target's peak rates. None of this is a timing."""

from collections.abc import Sequence
from pathlib import Path

from tconv.files import write_whole
from tconv.hardware.device import DeviceInfo, rates
from tconv.launch import disassembly, triton_api, waves
from tconv.launch.family import Candidate
from tconv.launch.figures import Estimate
from tconv.launch.latency import LATENCY_CLOCKS
from tconv.launch.launch import Launch
from tconv.launch.plan import fitted_launches, launches_for
from tconv.launch.tensors import Problem
from tconv.launch.traffic import L2_BYTES, LINE_BYTES, Traffic

_UNHIDDEN = 0.1
"""The share of each unit's time that the others fail to hide. It orders configs that memory bounds alike."""


def prepare(problem: Sequence[tuple[Problem, Candidate]], info: DeviceInfo) -> None:
    """Does the slow part of several estimates side by side."""
    launches = [launch for pair in problem for launch in launches_for(*pair, info)]
    list(triton_api.precompile(launches, info, triton_api.disassemble))


def estimate(problem: Problem, candidate: Candidate, info: DeviceInfo, save_preact: bool = True) -> Estimate:
    """Compiles a candidate for a GPU and reads its figures. Raises KernelError if it does not compile.

    `save_preact` is as for a plan's call.
    """
    kernels = [
        estimate_launch(launch, info, save_preact) for launch in fitted_launches(problem, candidate, info)
    ]
    registers, spill_bytes, shared_bytes, *work, _, _ = zip(*kernels, strict=True)
    longest = max(kernels, key=lambda kernel: kernel.bound_us)
    return Estimate(max(registers), max(spill_bytes), max(shared_bytes), *map(sum, work))._replace(
        round_trips=longest.round_trips, bytes_in_flight=longest.bytes_in_flight
    )


def estimate_launch(launch: Launch, info: DeviceInfo, save_preact: bool = True) -> Estimate:
    """One kernel. Its bound is the longest of its times for issue, memory, L1 and tensor cores."""
    binary = triton_api.compile_launch(launch, info)
    counts = disassembly.count(
        triton_api.disassemble(binary), binary.asm.get("ptx"), launch.trips, launch.guarded
    )
    peak = rates(info)
    threads = launch.programs * launch.warps * info.warp_size
    tensors = [spec for spec in launch.tensors if save_preact or not spec.stand_in]
    tensor_work = launch.programs * launch.trips * launch.dot_multiply_adds if counts.uses_tensor_cores else 0
    on_sms_us = max(
        counts.instructions * threads / peak.instructions,
        counts.l1_bytes * threads / peak.l1_bytes,
        tensor_work / peak.tensor_rate(tensors[0].dtype.itemsize),
    )
    memory_us = sum(spec.elements * spec.dtype.itemsize for spec in tensors) / peak.memory_bytes
    share = min(launch.programs / info.sms, 1)
    bound_us = max(memory_us, on_sms_us / share)
    wavefronts, l2_bytes = launch.traffic() if launch.traffic else Traffic()
    clocks = peak.l1_bytes / LINE_BYTES
    on_an_sm = max(launch.programs / info.sms, 1)
    resident = on_an_sm if info.is_amd else min(waves.resident_programs(launch, info), on_an_sm)
    latency_us = on_an_sm / resident * counts.round_trips.total * LATENCY_CLOCKS / (info.ghz * 1e3)
    busy = (on_sms_us / share, wavefronts / clocks / share, l2_bytes / L2_BYTES / clocks, latency_us)
    strain_us = max(bound_us, *busy) - bound_us + _UNHIDDEN * sum(busy)
    return Estimate(
        counts.registers,
        counts.spill_bytes,
        binary.metadata.shared,
        counts.instructions * threads,
        bound_us,
        strain_us,
        latency_us,
        counts.round_trips.each_trip,
        counts.round_trips.bytes_each * resident * launch.warps * info.warp_size,
    )


def dump(problem: Problem, candidate: Candidate, info: DeviceInfo, stem: Path) -> None:
    """Saves each kernel's binary, disassembly and intermediate forms, in files that start with `stem`."""
    for launch in launches_for(problem, candidate, info):
        binary = triton_api.compile_launch(launch, info)
        forms = {form: binary.asm[form] for form in ("cubin", "hsaco", "ptx", "ttgir") if form in binary.asm}
        forms["amdgcn" if info.is_amd else "sass"] = triton_api.disassemble(binary)
        for form, content in forms.items():
            path = stem.with_name(f"{stem.name}.{launch.kernel.__name__}.{form}")
            write_whole(path, content)

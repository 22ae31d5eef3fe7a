"""What tconv knows of a card comes from the card."""

import types

import pytest
import torch

from tconv.hardware import gpu
from tconv.hardware.device import Occupancy, rates, target
from tconv.launch import triton_api, waves

pytestmark = pytest.mark.oldest

# Capability, SMs, threads and KB of shared memory on an SM, memory clock in MHz, bus in bits.
T4, L4, B300 = (
    (7, 5, 40, 1024, 64, 5001, 256),
    (8, 9, 58, 1536, 100, 6251, 192),
    (10, 3, 148, 2048, 228, 0, 0),
)


@pytest.fixture
def described(monkeypatch):
    def described(major, minor, sms, threads, shared_kb, memory_mhz, bus, programs, amd=None):
        card = types.SimpleNamespace(
            name="A card",
            major=major,
            minor=minor,
            multi_processor_count=sms,
            warp_size=32,
            max_threads_per_multi_processor=threads,
            regs_per_multiprocessor=2**16,
            shared_memory_per_multiprocessor=shared_kb * 1024,
            shared_memory_per_block_optin=(shared_kb - (major >= 8)) * 1024,
            gcnArchName=amd,
            shared_memory_per_block=shared_kb * 1024,
            clock_rate=1_500_000,
            memory_clock_rate=memory_mhz * 1000,
            memory_bus_width=bus,
        )
        monkeypatch.setattr(torch.version, "hip", amd and "7.0")
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr(gpu, "_ask_the_driver", lambda device: [1_500_000, memory_mhz * 1000, programs])
        return gpu.describe.__wrapped__(torch.device("cuda", 0))

    return described


@pytest.mark.parametrize(("card", "bandwidth"), [(T4, 320), (L4, 300), (B300, target("sm_90").bandwidth)])
def test_the_bandwidth_is_the_cards_if_it_gives_one(card, bandwidth, described):
    assert rates(described(*card, 16)).memory_bytes == pytest.approx(bandwidth * 1e3, rel=1e-3)


@pytest.mark.parametrize(
    ("card", "answer", "occupancy"),
    [
        (T4, 16, Occupancy(32, 16, reserved_bytes=0)),
        (L4, 24, Occupancy(48, 24)),
        (L4, 0, Occupancy(48, 24)),
        (B300, 32, Occupancy(64, 32)),
    ],
)
def test_an_sm_holds_as_many_small_programs_as_the_card_says(card, answer, occupancy, described, monkeypatch):
    device = described(*card, answer)
    assert device.occupancy == occupancy
    binary = types.SimpleNamespace(metadata=types.SimpleNamespace(shared=0))
    monkeypatch.setattr(triton_api, "compile_launch", lambda launch, device: binary)
    monkeypatch.setattr(triton_api, "registers", lambda binary: 16)
    resident = [waves.resident_programs(types.SimpleNamespace(warps=warps), device) for warps in (1, 8)]
    assert resident == [occupancy.programs, occupancy.warps // 8]


@pytest.mark.parametrize(("arch", "bandwidth"), [("gfx90a", 1638.4), ("gfx942", target("gfx942").bandwidth)])
def test_an_amd_card_that_is_no_target_gives_its_own_bandwidth(arch, bandwidth, described):
    device = described(9, 0, 104, 2048, 64, 1600, 4096, 0, amd=f"{arch}:sramecc+:xnack-")
    assert (device.arch, device.ghz, device.bandwidth) == (arch, 1.5, pytest.approx(bandwidth))


@pytest.mark.cuda
def test_torch_and_the_driver_answer_every_question(simulator, device):
    card = gpu.describe(device)
    assert (card.name, card.arch, card.sms) == ("Simulated H100", "sm_90", 132)
    assert (card.occupancy, gpu._ask_the_driver(device)) == (Occupancy(64, 32), [1_755_000, 2_619_000, 32])
    assert card.bandwidth == pytest.approx(3352, abs=1)

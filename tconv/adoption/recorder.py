"""Hears of each new call: for the table of `tconv run`, and for its recording."""

import os
from pathlib import Path

import triton

from tconv.adoption import recording, report, run_settings, stored_calls
from tconv.cache.store import digest
from tconv.errors import TconvError, UnsupportedError
from tconv.hardware import gpu
from tconv.ops.user_kernel import cells
from tconv.ops.user_kernel.choosing import KernelDecision
from tconv.ops.user_kernel.findings import Findings
from tconv.ops.user_kernel.sample import reason_of
from tconv.ops.user_kernel.selection import Call, Selection


class Observer:
    def __init__(self) -> None:
        self._run = run_settings.current()
        self.is_recording = bool(self._run and self._run.recording)

    def chosen(
        self, selection: Selection, call: Call, config: triton.Config, decision: KernelDecision
    ) -> Findings | None:
        row, findings = report.Row.of(call.key, decision), None
        if self.is_recording and decision.cacheable:
            try:
                void_inputs = self._record(selection, call, config)
            except Exception as error:  # The program must run on.
                if gpu.is_crash(error):
                    raise
                row.note = f"not recorded: {error if isinstance(error, TconvError) else reason_of(error)}"
            else:
                row.note = "recorded" + (f", with only zeros in {', '.join(void_inputs)}" * bool(void_inputs))
                findings = Findings(void_inputs=void_inputs) if void_inputs else None
        report.add(row)
        return findings

    def _record(self, selection: Selection, call: Call, config: triton.Config) -> tuple[str, ...]:
        """Gives the inputs that hold only zeros, as in a server's warm-up. A later call then replaces it."""
        assert self._run and self._run.recording
        sample, folder = call.for_trials().sample, Path(self._run.recording)
        effects = sample.effects(call.configs.index(config) if config in call.configs else 0)
        if effects.has_addresses:
            raise UnsupportedError("it reaches memory by its address")
        tensors = sample.arguments.tensors()
        inputs = (name for name in sorted(effects.reads - effects.outputs.keys()) if tensors[name].numel())
        void_inputs = tuple(
            name for name in inputs if tensors[name].is_floating_point() and cells.is_void(tensors[name])
        )
        name = f"{call.key.identity.name[:100]}-{digest([call.wider_key, call.binary_of(call.configs[0])])}"
        path = folder / f"{name}{recording.SUFFIX}"
        if (held := recording.void_inputs_in(path)) is not None and len(held) <= len(void_inputs):
            return held
        header, contents = stored_calls.stored(selection, call, sample, void_inputs)
        used = sum(
            entry.stat().st_size
            for entry in os.scandir(folder)
            if entry.name != path.name and entry.name.endswith(recording.SUFFIX)
        )
        if used + (size := sum(view.bytes for view in header.views)) > self._run.most_bytes:
            raise UnsupportedError(
                f"its {size / 1e6:,.1f} MB would take {folder} past the limit of "
                f"{self._run.most_bytes / 1e9:g} GB; raise --record-limit, or record a smaller batch"
            )
        recording.write(path, header, contents)
        return void_inputs

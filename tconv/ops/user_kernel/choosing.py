"""Which config serves a kernel's new call: a cached one, a search's, or the first that is right."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch

from tconv import memos
from tconv.cache.entry import Entry
from tconv.cache.store import Store, digest, open_store
from tconv.errors import CrashError, KernelError, TconvError, TransientError
from tconv.hardware import gpu
from tconv.launch.family import Candidate
from tconv.ops.user_kernel import laps, pickling, reference, source
from tconv.ops.user_kernel.agreement import KernelTuner, journal_of
from tconv.ops.user_kernel.findings import Findings
from tconv.ops.user_kernel.keys import KernelKey
from tconv.ops.user_kernel.op import USER_KERNEL
from tconv.ops.user_kernel.sample import NO_MEMORY, reason_of
from tconv.ops.user_kernel.task import KernelCall, KernelTask
from tconv.runtime import fallback, serving
from tconv.runtime.select import CAPTURING, lenient, may_race, miss, on_miss_of, select
from tconv.settings import Options
from tconv.tuning import entries
from tconv.tuning.race import BUSY, isolated
from tconv.tuning.waiting import waiting_for

if TYPE_CHECKING:
    import optuna

_MOST_BINARIES = 256


class KernelDecision(NamedTuple):
    candidate: Candidate
    reason: str
    cacheable: bool = True
    findings: Findings | None = None
    """Those of the check, if one has run."""
    study: "optuna.Study | None" = None
    times: Mapping[str, float] | None = None
    """By candidate, in microseconds, after a search."""
    entry: Entry | None = None
    """That of the candidate, if it has won a search."""
    mismatches: int = 0
    """How many configs have just been found wrong."""
    has_failed: bool = False
    """Whether no config could be tried, so that the candidate is a guess."""


@dataclasses.dataclass
class Chooser:
    kernel_call: KernelCall
    options: Options
    binary_of: Callable[[Candidate], str]
    """A stable name for all that Triton specializes a config on, in this call."""
    warn: Callable[[str, str], None]
    """Takes a topic and a message."""
    rejected: set[str]
    """The configs that have failed on earlier calls. It gets those that fail now."""
    untested: Candidate | None = None
    """The winner of an earlier search whose check could not have failed."""
    latest: Candidate | None = None
    """The key's winner in another binary."""
    afresh: bool = False
    """Whether to search although there is an entry."""
    deadline: float | None = None
    """For an offline search, which keeps a journal and raises OutOfTimeError after this `time.monotonic`."""

    def choose(self) -> KernelDecision:
        spec, candidates, task = (
            self.kernel_call.sample.spec,
            self.kernel_call.candidates,
            KernelTask(self.kernel_call),
        )
        if len(candidates) == 1 and not spec.reference:
            return KernelDecision(candidates[0], "the only config")
        if source.is_interpreted(spec.function):
            with self._trying(self.kernel_call, torch.device("cpu"), None) as tuner:
                tuner.find_anchor()
                return KernelDecision(tuner.anchor, "the first config that is right, in the interpreter")
        if (device := gpu.current()) is None:
            return KernelDecision(
                candidates[0], "there is no GPU to tune on", cacheable=False
            )  # Triton says more.
        self._device, self._info, self._store = device, gpu.describe(device), open_store(self.options.cache)
        on_miss = on_miss_of(self.options)
        self._may_search = may_race(self.options) and len(candidates) > 1
        entry, stored = self._own_entry()
        if stored and self._has_passed(entry, stored):
            return KernelDecision(stored, "measured entry", entry=entry)
        self.untested = self.untested if self._may_search else None
        if (stored := stored or self.untested) is None:
            # `tconv.autotune` has no PyTorch to leave a call to, so `backend` does not apply.
            found = select(
                USER_KERNEL, self.kernel_call, self._info, lenient(self.options)._replace(backend="auto")
            )
            if on_miss == "error" and (found.entry is None or found.is_borrowed) and len(candidates) > 1:
                raise miss(task, self._info, self._store, 'run the kernel once with on_miss="tune"')
            stored = found.entry and found.candidate
        if gpu.is_capturing(device):
            candidate = self._unchecked(stored if entry else self.latest or stored)
            if spec.reference:
                self.warn("capture", f"{candidate} is captured unchecked for {task.key}; run one step first")
            return KernelDecision(candidate, CAPTURING, cacheable=False)
        gpu.synchronize(device)  # An error of the caller's own earlier work comes out here, as it is.
        # Threads that miss together would otherwise time each other.
        with memos.lock_for("races") if self._may_search else contextlib.nullcontext():
            return self._attempted(self.kernel_call, stored)

    def stored(self) -> Candidate | None:
        """The winner of the call's own entry. Nothing is launched."""
        if (device := gpu.current()) is None:
            return None
        self._info, self._store = gpu.describe(device), open_store(self.options.cache)
        return self._own_entry()[1]

    def _own_entry(self) -> tuple[Entry | None, Candidate | None]:
        """That of the call's key. A binary in which its winner has failed has an entry of its own."""
        if self.afresh and self._may_search:
            return None, None
        entry, candidate = self._entry_at(self.kernel_call.key)
        if candidate and (other := self._entry_at(self._key_apart(candidate)))[0]:
            return other
        return entry, candidate

    def _entry_at(self, key: KernelKey) -> tuple[Entry | None, Candidate | None]:
        entry = entries.tuned_entry(task := KernelTask(self.kernel_call), self._info, self._store, key)
        return entry, entry and entries.candidate_in(entry, task, self._info)

    def _has_passed(self, entry: Entry | None, candidate: Candidate) -> bool:
        return entry is not None and self.binary_of(candidate) in (entry.binaries or ())

    def _key_apart(self, failed: Candidate) -> KernelKey:
        key = self.kernel_call.key
        return key._replace(
            bucket=key.bucket._replace(search=digest([key.bucket.search, self.binary_of(failed)]))
        )

    def _unchecked(self, stored: Candidate | None) -> Candidate:
        """The stored config, or else the first, unless it has been seen to fail."""
        task, candidates = KernelTask(self.kernel_call), self.kernel_call.candidates
        sound = (
            candidate
            for candidate in (stored, *candidates)
            if candidate and str(candidate) not in self.rejected
        )
        sound = (
            candidate
            for candidate in sound
            if not entries.has_crashed(candidate, task, self._info, self._store)
        )
        return next(sound, candidates[0])

    def _attempted(self, kernel_call: KernelCall, stored: Candidate | None) -> KernelDecision:
        """If the check cannot run, configs are timed without it, unless the user has asked to doubt them."""
        sample, spec = kernel_call.sample, kernel_call.sample.spec
        try:
            with self._trying(kernel_call, self._device, self._store) as tuner:
                return self._told(tuner, self._tried(tuner, stored))
        except Exception as error:
            is_memory, reason = isinstance(error, torch.OutOfMemoryError), reason_of(error)
            is_last = spec.reference or spec.isolate or sample.obstacle or isinstance(error, TransientError)
            is_ours = not (is_last or isinstance(error, (TconvError, Warning)) or gpu.is_crash(error))
            if not (is_memory or is_ours or isinstance(error, TransientError)):
                raise
        if not is_last:  # Outside the handler, whose traceback holds the copies.
            sample = dataclasses.replace(
                sample, obstacle=NO_MEMORY if is_memory else f"the check fails with {reason}"
            )
            return self._attempted(KernelCall(kernel_call.key, sample), stored)
        return KernelDecision(self._unchecked(self._own_entry()[1]), reason, has_failed=True)

    @contextlib.contextmanager
    def _trying(
        self, kernel_call: KernelCall, device: torch.device, store: Store | None
    ) -> Iterator[KernelTuner]:
        sample, spec = kernel_call.sample, kernel_call.sample.spec
        with contextlib.ExitStack() as held:
            held.enter_context(isolated(device))
            # A kernel whose IR cannot be read may reach these by their addresses, in spite of the copies.
            if not source.has_readable_ir(spec.function, sample.configs):
                held.enter_context(laps.preserved(sample, (*spec.restore_value, *spec.reset_to_zero)))
            if spec.reference:
                kernel_call = dataclasses.replace(kernel_call, reference=reference.answer_of(sample))
            if spec.isolate:
                kernel_call = held.enter_context(pickling.by_file(kernel_call))
            held.enter_context(tuner := KernelTuner(kernel_call, device, store))
            try:
                yield tuner
            except CrashError as error:
                assert store
                raise fallback.noted(error, tuner.task, device, store, "restart with isolate=True") from error
            finally:
                self.rejected.update(
                    name for name, failure in tuner.failures.items() if failure.cause != "machine"
                )

    def _tried(self, tuner: KernelTuner, stored: Candidate | None) -> KernelDecision:
        entry, tuned = self._own_entry()  # Another thread may have been at it.
        if tuned and self._has_passed(entry, tuned):
            return KernelDecision(tuned, "measured entry", entry=entry)
        key, stored = self.kernel_call.key, tuned or stored
        if tuned or self.untested or not self._may_search:
            candidate = tuner.confirmed(stored)
            findings = tuner.ask(KernelTask.findings)
            if entry and candidate == tuned:
                self._note_binary(entry, tuned, findings, tuner)
                return KernelDecision(tuned, "measured entry, checked again", findings=findings, entry=entry)
            if not self._may_search:
                return self._untimed(tuner, stored, candidate)._replace(findings=findings)
            if candidate == self.untested and findings.is_vacuous:
                return KernelDecision(candidate, "its check still cannot fail", findings=findings)
            if entry and tuned:  # It is replaced only if it is not known to serve another binary.
                assert isinstance(entry.key, KernelKey)
                key = self._key_apart(tuned) if entry.binaries and entry.key == key else entry.key
        with waiting_for(f"searching the configs of {key}", "Later runs take the winner from the cache."):
            return self._searched(tuner, key, replaces=bool(tuned) or self.afresh)

    def _untimed(self, tuner: KernelTuner, stored: Candidate | None, candidate: Candidate) -> KernelDecision:
        key = self.kernel_call.key
        if candidate == stored:
            return KernelDecision(candidate, "nearest measured entry")
        if self.options.strict and len(self.kernel_call.candidates) > 1:
            lack = serving.why_missed(serving.Neighbours(self._store, key, self._info))
            lack = f"its cached {stored} fails the check" if stored else lack
            raise KernelError(f"strict is set, and no tuned config can serve {key}: {lack}")
        if stored:
            reason = tuner.failures[str(stored)].reason
            self.warn("mismatch", f"tconv passes over the cached {stored} for {key}: {reason}")
        return KernelDecision(candidate, "the first config that is right, since nothing may be timed")

    def _searched(self, tuner: KernelTuner, key: KernelKey, replaces: bool) -> KernelDecision:
        journal = None if self.deadline is None else journal_of(key, self._info, self._store)
        entry = tuner.searched(self._store.entries(), journal, self.deadline or math.inf)
        findings = tuner.ask(KernelTask.findings)
        if journal:  # Its verdicts hold only for this call's data.
            journal.unlink(missing_ok=True)
        candidate = entries.candidate_in(entry, tuner.task, self._info) or tuner.anchor
        doubts = [failure.reason for failure in tuner.failures.values() if failure.cause == "machine"]
        doubts += [str(entry.note)] * (entry.family is None) + [BUSY] * (not tuner.ask(KernelTask.is_steady))
        if doubts:
            self.warn("unstored", f"tconv stores no winner for {key}: {doubts[0]}")
        elif not (findings.is_vacuous or tuner.kernel_call.sample.obstacle):
            binaries = () if findings.void_inputs else (self.binary_of(candidate),)
            entry = entry._replace(
                key=key, binaries=binaries, note=findings.gap and f"unchecked: {findings.gap}"
            )
            # Of ranks that search together, all take the winner that was stored first.
            held = None if replaces else self._entry_at(key)[1]
            if held and tuner.times.get(str(held), math.inf) < math.inf:
                candidate = held
            else:
                self._store.put(entry, entry.covers if replaces else None)
        return KernelDecision(
            candidate, f"just measured: {tuner.progress}", True, findings, tuner.study, tuner.times, entry
        )

    def _note_binary(
        self, entry: Entry, candidate: Candidate, findings: Findings, tuner: KernelTuner
    ) -> None:
        """So that a later process launches it at once."""
        is_settled = not (findings.is_vacuous or findings.void_inputs or tuner.kernel_call.sample.obstacle)
        if (
            is_settled
            and not self._store.read_only
            and entry in self._store.neighbours(entry.device, entry.key)
        ):
            binaries = (*(entry.binaries or ()), self.binary_of(candidate))[-_MOST_BINARIES:]
            with contextlib.suppress(OSError):
                self._store.write(entry._replace(binaries=binaries))

    def _told(self, tuner: KernelTuner, decision: KernelDecision) -> KernelDecision:
        key, mismatches = self.kernel_call.key, tuner.mismatches
        if decision.findings and decision.findings.gap:
            self.warn(
                "gap",
                f"tconv cannot check the configs of {key}, so times alone decide: {decision.findings.gap}",
            )
        if tuner.overruled:
            self.warn(
                "overruled",
                f"the first config of {key}, {tuner.overruled}, differs from a larger group that agrees with "
                f"{tuner.anchor}, so one of those serves. If the first is right, pass a `reference`",
            )
        elif mismatches and tuner.kernel_call.reference is None:
            name, reason = next(iter(mismatches.items()))
            self.warn(
                "mismatch",
                f"tconv rejects {len(mismatches)} of the configs of {key}, such as {name}: {reason}. The "
                f"reference is the first config that runs, {tuner.anchor}. If that is the wrong one, or both "
                "are right, pass a `reference`",
            )
        return decision._replace(mismatches=len(mismatches))

"""Checking a script: finding out how it wants to be started, and telling its own failures from the check's doing."""

import itertools
import time
from dataclasses import replace
from pathlib import Path

from anyrank.checks.findings import Findings
from anyrank.scripts.sandbox.outputs import folders_at
from anyrank.scripts.sandbox.sandbox import scratch_folder
from anyrank.scripts.source import read_cells
from anyrank.scripts.status import Ending, Failure

from .across_ranks import compare_ranks
from .attempts import Attempt, run_once
from .records import Launcher, Settings, Shorten
from .result import Result, summarize

# A shortened run can cause these, as in `plt.plot(range(epochs), losses)`.
CAUSED_BY_SHORTENING = {
    "AssertionError",
    "AttributeError",
    "FileNotFoundError",
    "IndexError",
    "KeyError",
    "NameError",
    "RuntimeError",
    "StopIteration",
    "TypeError",
    "UnboundLocalError",
    "ValueError",
    "ZeroDivisionError",
}


def check_script(settings: Settings) -> Result:
    read_cells(settings.script)  # A file that cannot be read is refused before any process starts.
    values = [arg.rpartition("=")[2] for arg in settings.args]
    settings = replace(settings, outputs=frozenset(folders_at([settings.script, *values])))
    with scratch_folder() as scratch:
        return _Checker(scratch, settings.timeout).check(settings)


class _Checker:
    def __init__(self, scratch: Path, timeout: float) -> None:
        self.scratch = scratch
        self.deadline = time.monotonic() + timeout
        self.findings = Findings()
        self._attempt_numbers = itertools.count()

    def check(self, settings: Settings) -> Result:
        attempt = self._run_with_right_launcher(settings)
        self._collect_findings(attempt)

        if attempt.failure and any("DataParallel" in record.tools for record in attempt.records):
            attempt = self._retry_on_one_gpu(attempt, attempt.failure)
        is_failure_in_doubt = False
        if attempt.failure and _may_be_from_shortening(attempt, attempt.failure):
            attempt, is_failure_in_doubt = self._retry_with_longer_loops(attempt, attempt.failure)

        has_several_gpus = any(record.rank is not None or "DataParallel" in record.tools for record in attempt.records)
        findings = [each for each in self.findings if not (has_several_gpus and each.id == "tied-to-one-gpu")]
        return summarize(attempt, findings, is_failure_in_doubt=is_failure_in_doubt)

    def _run(self, settings: Settings) -> Attempt:
        """Each run has a scratch folder of its own, so that it does not resume from another's checkpoint."""
        attempt = run_once(settings, self.scratch / str(next(self._attempt_numbers)), self.deadline)
        if attempt.has_refused_write:  # The sandbox can take most such writes if it is told of them.
            paths = {path for record in attempt.records for path in record.changed_paths}
            outputs = settings.outputs | paths | folders_at(paths)
            if outputs != settings.outputs:
                retry = self._run(replace(settings, outputs=outputs))
                return attempt if retry.timed_out else retry
        return attempt

    def _run_with_right_launcher(self, settings: Settings) -> Attempt:
        plain = self._run(settings)
        if not plain.ended_with(Ending.NEEDS_TORCHRUN):
            return plain

        is_required = any(record.requires_torchrun for record in plain.records)
        launched = self._run(replace(settings, launcher=Launcher.TORCHRUN, may_change_launcher=not is_required))
        if launched.ended_with(Ending.NEEDS_PYTHON) or (launched.failure and not launched.ranks and not is_required):
            # The script only asks whether it has a rank, or it spawns its ranks itself.
            return self._run(replace(settings, launcher=Launcher.PYTHON))
        return launched

    def _retry_on_one_gpu(self, failed: Attempt, failure: Failure) -> Attempt:
        """A line that fails only if the model is replicated is a finding, and not a failure of the script's own."""
        retry = self._run(replace(failed.settings, replicates=False))
        if not _got_past(retry, failure):
            return failed
        if not self.findings.errors():  # Otherwise the failure most likely follows from those.
            error = f"{failure.type_name}: {failure.message}"
            self.findings.report("fails-under-data-parallel", failure.location, error=error)
        self._collect_findings(retry)
        return retry

    def _retry_with_longer_loops(self, failed: Attempt, failure: Failure) -> tuple[Attempt, bool]:
        """Return the attempt to report, and whether it is still unknown what has caused its failure."""
        for level in (Shorten.TRAINING_LOADERS, Shorten.NOTHING):
            retry = self._run(replace(failed.settings, shorten=level))
            if retry.timed_out:
                return failed, True
            if _got_past(retry, failure):
                self._collect_findings(retry)
                failed = retry
            if retry.failure is None or not _may_be_from_shortening(retry, retry.failure):
                break
        return failed, False

    def _collect_findings(self, attempt: Attempt) -> None:
        for record in attempt.records:
            for finding in record.findings:
                self.findings.add(finding)
        for ranks in attempt.groups_of_ranks():
            if len(ranks) > 1:
                compare_ranks(ranks, self.findings)


def _may_be_from_shortening(attempt: Attempt, failure: Failure) -> bool:
    return failure.type_name in CAUSED_BY_SHORTENING and any(record.was_shortened for record in attempt.records)


def _got_past(retry: Attempt, failure: Failure) -> bool:
    if retry.failure:
        return retry.failure.location != failure.location
    return not retry.timed_out

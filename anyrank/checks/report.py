"""What `anyrank check` prints: text for people, and JSON for editors and CI."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

from anyrank.scripts.source import CELL_SEPARATOR
from anyrank.scripts.status import Failure
from anyrank.trainers.locations import SourceLocation

from .findings import Finding
from .scripts.result import Result

WIDTH = 110
LINES_OF_OUTPUT = 15
OFFER_OF_RUN = "If the script works on one GPU, this runs it on all of them as it is, with one GPU's result:"


def format_findings(result: Result) -> str:
    """The report on a recipe."""
    sections = [_format_finding(finding) for finding in result.findings]
    return "\n\n".join([*sections, *_format_held_back(result), _count(result.findings)])


def format_result(result: Result) -> str:
    """The report on a script."""
    sections = [_format_finding(finding) for finding in result.findings]
    if any(result.peak_bytes.values()):
        sections.append(_format_memory(result))
    if result.failure:
        sections.append(_format_failure(result.failure, result.advice, result.output))
    sections += _format_held_back(result)
    if result.exercised:
        sections.append(_format_list(f"Exercised, with {result.shape}:", result.exercised))
    sections.append(_format_list("Not exercised:", result.not_exercised))
    if result.run_command:
        sections.append(f"{OFFER_OF_RUN}\n    {result.run_command}")

    if result.failure:
        found = f" Until then: {_count(result.findings)}" if result.findings else ""
        sections.append(f"The check is incomplete, because the script {_describe(result.failure)}.{found}")
    else:
        sections.append(_count(result.findings))
    return "\n\n".join(sections)


def format_json(result: Result) -> str:
    report: dict[str, Any] = {
        "status": result.status,
        "shape": result.shape or None,
        "findings": [
            _locate(finding.location)
            | {"id": finding.id, "severity": _severity(finding), "kind": finding.kind}
            | {"problem": finding.problem, "fix": finding.fix}
            for finding in result.findings
        ],
        "failure": None,
        "peak_bytes": {f"cuda:{gpu}": size for gpu, size in result.peak_bytes.items()},
        "surplus_on_gpu_0": [_locate(each.location) | {"bytes": each.bytes} for each in result.surplus],
        "exercised": result.exercised,
        "not_exercised": result.not_exercised,
        "held_back": result.held_back,
        "run_command": result.run_command or None,
    }
    if result.failure:
        failure = result.failure
        described = {"type": failure.type_name, "message": failure.message, "traceback": failure.details}
        report["failure"] = _locate(failure.location) | described | {"advice": result.advice or None}
    return json.dumps(report, indent=2)


def _locate(location: SourceLocation | None) -> dict[str, Any]:
    if location is None:
        return {"file": None, "line": None}
    file, _, _ = str(location).rpartition(":")
    if CELL_SEPARATOR not in file:
        return {"file": file, "line": location.line}
    notebook, _, cell = file.rpartition(CELL_SEPARATOR)
    return {"file": notebook, "cell": int(cell), "line": location.line}


def _severity(finding: Finding) -> str:
    return "error" if finding.is_error else "warning"


def _count(findings: Sequence[Finding]) -> str:
    if not findings:
        return "No faults found."
    errors = sum(finding.is_error for finding in findings)
    return f"{errors} error(s), {len(findings) - errors} warning(s)."


def _format_finding(finding: Finding) -> str:
    lines = _heading(finding.location, f"{_severity(finding)}: {finding.kind}")
    lines += _wrap(finding.problem)
    if finding.fix:
        lines += _wrap(f"Fix: {finding.fix}")
    lines += _wrap(f"Id: {finding.id}")
    return "\n".join(lines)


def _heading(location: SourceLocation | None, text: str) -> list[str]:
    if location is None:
        return [text]
    quoted = [f"    > {location.source}"] if location.source else []
    return [f"{location}: {text}", *quoted]


def _wrap(text: str, first_indent: str = "    ") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, initial_indent=first_indent, subsequent_indent="    ")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def _format_list(title: str, items: list[str]) -> str:
    return "\n".join([title, *(line for item in items for line in _wrap(item, first_indent="  - "))])


def _format_held_back(result: Result) -> list[str]:
    return [_format_list("Held back, and not sent:", result.held_back)] if result.held_back else []


def _format_memory(result: Result) -> str:
    peaks = ", ".join(f"GPU {gpu} held {_format_bytes(size)}" for gpu, size in result.peak_bytes.items())
    lines = [f"Tensors at their peak: {peaks}."]
    if result.surplus:
        lines[0] += " These lines put the most surplus on GPU 0:"
    for location, size in result.surplus:
        lines.append(f"    {_format_bytes(size):>9}  {location}  {textwrap.shorten(location.source, 70)}")
    return "\n".join(lines)


def _format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "bytes" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def _describe(failure: Failure) -> str:
    where = f" at {failure.location}" if failure.location else ""
    reasons = {
        "no training": "never trained",
        "no GPU": "never used a GPU",
        "a timeout": f"ran out of time{where}",
        "too many steps": "was stopped before its end",
        "an early end": "did not reach its end",
    }
    return reasons.get(failure.type_name, f"failed{where}")


def _format_failure(failure: Failure, advice: str, output: str) -> str:
    lines = _heading(failure.location, f"the script stopped: {failure.type_name}")
    if failure.type_name == "SystemExit" or not failure.details:
        lines += _wrap(f"It exited with {failure.message}." if failure.details else failure.message)
    else:
        lines += textwrap.indent(failure.details, "    ").splitlines()
    lines += _wrap(advice)
    last_lines = [line for line in output.splitlines() if line.strip()][-LINES_OF_OUTPUT:]
    if last_lines:
        lines += ["    Its last output:", *(f"    | {line[:200]}" for line in last_lines)]
    return "\n".join(lines)

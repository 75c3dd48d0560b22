"""A fault that was found in a user's code: the rule that it breaks, its line, and what to do about it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from anyrank.trainers.locations import SourceLocation

from .rules import RULES


class Finding(NamedTuple):
    id: str  # A key of `RULES`.
    location: SourceLocation | None
    problem: str
    fix: str
    is_error: bool

    @classmethod
    def of(
        cls,
        rule_id: str,
        location: SourceLocation | None,
        other: SourceLocation | None = None,
        *,
        fix: str | None = None,
        is_error: bool | None = None,
        **details: object,
    ) -> "Finding":
        """Fill in a rule's texts with `details`. Give `fix` or `is_error` if this case knows better than its rule.

        `other` is a second line that takes part. A text names it with {at_other}.
        """
        rule = RULES[rule_id]
        location = location or other
        details["at_other"] = f" at {other}" if other and other != location else ""
        problem = rule.problem.format(**details)
        fix = fix or rule.fix.format(**details)
        return cls(rule_id, location, problem, fix, rule.is_error if is_error is None else is_error)

    @property
    def kind(self) -> str:
        return RULES[self.id].kind

    def __str__(self) -> str:
        text = f"{self.problem} {self.fix}"
        return f"{self.location}: {text}" if self.location else text


class Findings:
    """Keeps the most severe finding of each kind on each line, and calls `on_change` after each one that it keeps."""

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self.on_change = on_change
        self._kept: dict[tuple[str, SourceLocation | None], Finding] = {}

    def __iter__(self) -> Iterator[Finding]:
        return iter(list(self._kept.values()))

    def report(self, rule_id: str, *locations: SourceLocation | None, **details: Any) -> None:
        """This takes the arguments of `Finding.of`."""
        self.add(Finding.of(rule_id, *locations, **details))

    def add(self, finding: Finding) -> None:
        key = (finding.kind, finding.location)
        known = self._kept.get(key)
        if known is None or (finding.is_error and not known.is_error):
            self._kept[key] = finding
            self.on_change()

    def errors(self) -> list[Finding]:
        return [finding for finding in self if finding.is_error]

    def clear(self) -> None:
        self._kept.clear()


def in_order_of_lines(findings: Iterable[Finding]) -> list[Finding]:
    """A warning is left out if its line also has an error."""
    findings = sorted(findings, key=lambda finding: finding.location or ("", 0))
    lines_with_errors = {finding.location for finding in findings if finding.is_error and finding.location}
    return [finding for finding in findings if finding.is_error or finding.location not in lines_with_errors]


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"

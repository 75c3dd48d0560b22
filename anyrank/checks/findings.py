"""A fault that was found in a user's code: the rule that it breaks, its line, and what to do about it."""

from typing import NamedTuple

from anyrank.trainers.locations import SourceLocation

OFFER_SHARDS = "To keep the code as it is, train with --shards K, which runs the same K shards on any number of ranks."


class Finding(NamedTuple):
    kind: str
    location: SourceLocation | None
    problem: str
    fix: str
    is_error: bool = True

    def offering_shards(self) -> "Finding":
        """For a fault that --shards does away with."""
        return self._replace(fix=f"{self.fix} {OFFER_SHARDS}")

    def __str__(self) -> str:
        text = f"{self.problem} {self.fix}"
        return f"{self.location}: {text}" if self.location else text

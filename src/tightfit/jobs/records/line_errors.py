"""Counts the errors in a job's records."""

from dataclasses import dataclass, field

_MAX_KEPT_MESSAGES = 5


@dataclass
class LineErrors:
    """A count of errors in a file's lines, with the messages of the first few. The fields are keys of `--json`."""

    count: int = 0
    first: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, line: int, cause: object) -> None:
        self.add_at(f"Line {line:,}", cause)

    def add_at(self, location: str, cause: object) -> None:
        self.count += 1
        if len(self.first) < _MAX_KEPT_MESSAGES:
            self.first.append(f"{location}: {cause}")

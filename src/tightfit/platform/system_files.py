"""Reads the small text files of /proc and /sys, any of which may be missing."""

from pathlib import Path


def read_text(path: Path) -> str:
    """Returns a file's text, which is empty if the file cannot be read."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_numbers(*paths: Path) -> list[int]:
    """Returns the numbers in these files. `max` and -1, which both mean no limit, are left out."""
    return [int(word) for path in paths for word in read_text(path).split() if word.isdigit()]


def read_fields(path: Path) -> dict[str, int]:
    """Parses a file whose lines are a name and a number. Other lines are skipped."""
    fields = {}
    for line in read_text(path).splitlines():
        words = line.split()
        if len(words) > 1 and words[1].isdigit():
            fields[words[0]] = int(words[1])
    return fields

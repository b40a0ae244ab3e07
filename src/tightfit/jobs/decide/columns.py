"""Which of a table's columns, or of a flat JSON object's keys, are a record's id, its state and its labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.decide.lines import plain

LABEL_PREFIX = "label_"
_UNNAMED_LABELS = ("label", "labels")  # they do not say which question they answer


class AmbiguousColumns(TightfitError):
    """Only the user can say which columns the model may see. It stops the whole job."""


class Roles(NamedTuple):
    """Columns by their `plain` names."""

    id: str | None
    state: list[str]
    labels: dict[str, list[str]]
    """For each question that has any, the columns that could label it."""


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns, and the rules for what it leaves open."""

    text: Sequence[str] = ()
    id: str | None = None
    join_ambiguous: bool = False
    """Several columns that could each be the state are all used, and not refused."""
    show_unnamed_labels: bool = False
    """A column that is only called `label` counts as text."""

    def __post_init__(self) -> None:
        if not all(map(plain, self.named)):
            raise TightfitError("--text-column and --id-column need the name of a column.")

    @property
    def named(self) -> list[str]:
        """The columns that the user named, as typed."""
        return [*self.text] if self.id is None else [*self.text, self.id]

    @property
    def id_name(self) -> str:
        return plain(self.id or "id")

    def roles(self, names: Collection[str], questions: Sequence[str]) -> Roles:
        """Gives each of `names` its role. Raises AmbiguousColumns if more than one could be the state."""
        chosen = {plain(name) for name in self.text}
        id = self.id_name if self.id_name in names else None
        free = [name for name in names if name not in chosen and name not in (id, "id")]
        labels = self._labels(free, questions)
        if chosen:
            return Roles(id, [name for name in names if name in chosen], labels)

        hidden = {name for columns in labels.values() for name in columns}
        if not self.show_unnamed_labels:
            hidden.update(_UNNAMED_LABELS)
        state = [name for name in free if name not in hidden and not name.startswith(LABEL_PREFIX)]
        if "state" in state and self.join_ambiguous:
            state = ["state"]
        if len(state) > 1 and not self.join_ambiguous:
            raise AmbiguousColumns(self._question(state, has_id=id is not None))
        return Roles(id, state, labels)

    def _labels(self, names: Sequence[str], questions: Sequence[str]) -> dict[str, list[str]]:
        labels = {}
        available = set(names) - {"state"}
        for question in questions:
            found = available & {plain(question), LABEL_PREFIX + plain(question)}
            if not found and len(questions) == 1 and not self.show_unnamed_labels:
                found = available.intersection(_UNNAMED_LABELS)
            if found:
                labels[question] = sorted(found)
        return labels

    @staticmethod
    def _question(candidates: Sequence[str], has_id: bool) -> str:
        question = (
            f"The state could be any of these: {', '.join(candidates):.300}. "
            "Name each one that the model should see with --text-column NAME"
        )
        return f"{question}." if has_id else f"{question}, and any that identifies a record with --id-column NAME."

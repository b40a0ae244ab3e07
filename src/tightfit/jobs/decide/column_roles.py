"""Decides which columns of a table, or keys of a flat JSON object, hold a record's id, its state and its labels."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tightfit.errors import TightfitError
from tightfit.jobs.records.line_reader import normalize_name

LABEL_PREFIX = "label_"
_UNNAMED_LABELS = ("label", "labels")  # these names do not say which question they answer


class AmbiguousColumnsError(TightfitError):
    """Several columns could be the state. Only the user can say which the model may see, so the whole job stops."""


class ColumnRoles(NamedTuple):
    """The role of each column that is used. The names are normalized."""

    id: str | None
    state: list[str]
    labels: dict[str, list[str]]
    """The columns that could hold a question's labels, for each question that has any."""


@dataclass(frozen=True)
class ColumnChoice:
    """The user's choice of columns, and the rules for the columns that the user did not name."""

    text: Sequence[str] = ()
    """The values of `--text-column`."""
    id: str | None = None
    """The value of `--id-column`."""
    join_ambiguous: bool = False
    """If true, several columns that could each be the state are all used instead of being refused."""
    show_unnamed_labels: bool = False
    """If true, a column that is only called `label` or `labels` counts as text."""

    def __post_init__(self) -> None:
        if not all(map(normalize_name, self.named)):
            raise TightfitError("--text-column and --id-column need the name of a column.")

    @property
    def named(self) -> list[str]:
        """The columns that the user named, as typed."""
        return [*self.text] if self.id is None else [*self.text, self.id]

    @property
    def id_name(self) -> str:
        return normalize_name(self.id or "id")

    def assign_roles(self, names: Collection[str], question_ids: Sequence[str]) -> ColumnRoles:
        """Gives each of the normalized `names` its role. Raises AmbiguousColumnsError if several could be the state."""
        text_columns = {normalize_name(name) for name in self.text}
        id_column = self.id_name if self.id_name in names else None
        unassigned = [name for name in names if name not in text_columns and name not in (id_column, "id")]
        labels = self._find_label_columns(unassigned, question_ids)
        if text_columns:
            return ColumnRoles(id=id_column, state=[name for name in names if name in text_columns], labels=labels)

        hidden_from_model = {name for columns in labels.values() for name in columns}
        if not self.show_unnamed_labels:
            hidden_from_model.update(_UNNAMED_LABELS)
        state = [name for name in unassigned if name not in hidden_from_model and not name.startswith(LABEL_PREFIX)]
        if "state" in state and self.join_ambiguous:
            state = ["state"]
        if len(state) > 1 and not self.join_ambiguous:
            raise _ambiguous_columns_error(state, has_id=id_column is not None)
        return ColumnRoles(id=id_column, state=state, labels=labels)

    def _find_label_columns(self, names: Sequence[str], question_ids: Sequence[str]) -> dict[str, list[str]]:
        """Finds the columns called QUESTION or label_QUESTION. A sole question may also take one called `label`."""
        labels = {}
        available = set(names) - {"state"}
        for question_id in question_ids:
            name = normalize_name(question_id)
            found = available & {name, LABEL_PREFIX + name}
            if not found and len(question_ids) == 1 and not self.show_unnamed_labels:
                found = available.intersection(_UNNAMED_LABELS)
            if found:
                labels[question_id] = sorted(found)
        return labels


def _ambiguous_columns_error(candidates: Sequence[str], *, has_id: bool) -> AmbiguousColumnsError:
    message = (
        f"The state could be any of these: {', '.join(candidates):.300}. "
        "Name each one that the model should see with --text-column NAME"
    )
    if not has_id:
        message += ", and any that identifies a record with --id-column NAME"
    return AmbiguousColumnsError(f"{message}.")

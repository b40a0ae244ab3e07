"""A conversation: the turns that the model is given, and where all of its turns are kept."""

from collections.abc import Sequence
from itertools import chain

from tightfit.cli.chat.saved_chats import ResumedChat, SavedChat, encode_messages
from tightfit.cli.terminal_text import note
from tightfit.engine.spool import ByteSpool
from tightfit.memory.workload import TEXT_BYTES_PER_TOKEN
from tightfit.sizes import KIB
from tightfit.text.chat_template import Message

_SPOOL_BYTES = 256 * KIB


class Conversation:
    """Once it has a name, each change is saved. Turns that were dropped to fit the context are saved too."""

    def __init__(self, *, model: str, system: str | None) -> None:
        self.system = system
        self.turns: list[Message] = []
        """The messages that the model is still given, without the system message."""
        self.saved: SavedChat | None = None
        self._model = model
        self._unsaved: list[Message] = []
        """What a conversation with a name has yet to write, because writing it failed."""
        self._dropped = ByteSpool(_SPOOL_BYTES)

    @property
    def messages(self) -> list[Message]:
        return [*_system_messages(self.system), *self.turns]

    def resume(self, saved: SavedChat, *, context: int) -> ResumedChat | None:
        """Goes on with a saved conversation, or begins one of that name and returns None."""
        resumed = saved.resume(max_bytes=context * TEXT_BYTES_PER_TOKEN) if saved.exists() else None
        self.clear()
        self.saved = saved
        if resumed:
            self.system = resumed.system
            self.turns = list(resumed.messages)
            if not resumed.is_whole:
                note(f"The start of {saved.name} does not fit the context of {context:,} tokens, and is left out.")
        else:
            self._unsaved = _system_messages(self.system)
        return resumed

    def save_as(self, saved: SavedChat) -> None:
        """Names the conversation. If it had a name, the file of that name stays as it is."""
        if self.saved and self.saved.exists():
            lines = chain(self.saved.read_blocks(), encode_messages(self._unsaved))
        else:
            system_lines = encode_messages(_system_messages(self.system))
            lines = chain(system_lines, self._dropped.read_blocks(_SPOOL_BYTES), encode_messages(self.turns))
        saved.create(lines, model=self._model)
        self.saved = saved
        self._unsaved = []

    def set_system(self, system: str | None) -> None:
        """Changes the system message. The change is saved with the next turn, or by `flush`."""
        if system != self.system and self.saved:
            self._unsaved.append({"role": "system", "content": system or ""})
        self.system = system

    def drop_oldest(self, count: int) -> None:
        """Stops giving the model the first `count` messages of `turns`."""
        if not self.saved:
            for line in encode_messages(self.turns[:count]):
                self._dropped.write(line)
        del self.turns[:count]

    def add_turn(self, messages: Sequence[Message]) -> None:
        self.turns += messages
        if self.saved:
            self._unsaved += messages
        self.flush()

    def flush(self) -> None:
        if self.saved and self._unsaved:
            self.saved.append(self._unsaved, model=self._model)
            self._unsaved = []

    def forget_name(self) -> None:
        self.saved = None
        self._unsaved = []

    def clear(self) -> None:
        """Begins a new conversation without a name. The system message stays."""
        self.turns = []
        self.forget_name()
        self._dropped.close()
        self._dropped = ByteSpool(_SPOOL_BYTES)


def _system_messages(system: str | None) -> list[Message]:
    return [] if system is None else [{"role": "system", "content": system}]

"""GPT-2's alphabet, in which a byte-level BPE vocabulary spells its tokens' bytes."""


def _spell_bytes() -> list[str]:
    """A printable byte is spelled as itself, and the other bytes as the characters from U+0100 on."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    unprintable = [byte for byte in range(256) if byte not in printable]
    return [chr(byte if byte in printable else 0x100 + unprintable.index(byte)) for byte in range(256)]


BYTE_TO_CHAR = _spell_bytes()
_CHAR_TO_BYTE = {char: byte for byte, char in enumerate(BYTE_TO_CHAR)}


def spelled_bytes(token: str) -> bytes:
    """Returns the bytes that a token spells. A token with a character outside the alphabet stands for itself."""
    try:
        return bytes(map(_CHAR_TO_BYTE.__getitem__, token))
    except KeyError:
        return token.encode()

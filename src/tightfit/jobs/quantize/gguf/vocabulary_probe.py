"""Texts on which two tokenizers disagree, if they differ in how they normalize, split or merge."""

import random

_PROSE = (
    "The quick brown fox can't jump, and I'LL say they've TRIED.  It's 3.14159 o'clock on 2024-07-01!\n\n"
    "def parseHTTPResponse(self, *args):\r\n\treturn {'url': 'https://example.org/a_b?c=1234567'}  # ok\n"
    "        x += y[0] // 2;\n\n\n   \n"
    "Größe, déjà vu, Ærø, İstanbul, Tiếng Việt, cafe\u0301, \ufb01n, x², ½, Ⅳ. "
    "Съешь ещё этих мягких булок. Καλημέρα κόσμε. مرحبا بالعالم ١٢٣٤ שלום "
    "नमस्ते दुनिया สวัสดีชาวโลก 안녕하세요 세계 "
    "你好，世界。GPU显存不足123个。こんにちは、カタカナと漢字 Ａ１ "  # noqa: RUF001
    "🚀 😶\u200d🌫\ufe0f 🇩🇪 ∑ €5 \U00020000\u00a0end "
)
# One or more of each class of characters that a pre-tokenizer's pattern may tell apart.
_FRAGMENTS = (
    *"aAbZéÉßяЯǅʰ中文あカー한กनि\u0301",
    *("the", "The", "HTTP", "'s", "'T", "'re", "'VE", "'m", "'ll", "'D"),
    *("1", "23", "456", "7890", "٣", "²", "Ⅳ"),
    *"'\".,!?-_/\\()[{$+=^~`#@&%。、«€©😀",
    *(" ", " ", " ", "  ", "\t", "\n", "\n", "\r\n", "\r", "\u00a0", "\u3000", "\u200b"),
)
# Most pairs of fragments occur, and each text is short enough to be encoded whole.
_JUMBLES = 20
_FRAGMENTS_PER_JUMBLE = 500

PROBE_CONVERSATION = (
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "Thanks. And in 中文?"},
)


def probe_texts() -> list[str]:
    """Returns prose in many scripts, a few beginnings of a text, and fixed jumbles of every class of character."""
    generator = random.Random(0)
    jumbles = ["".join(generator.choices(_FRAGMENTS, k=_FRAGMENTS_PER_JUMBLE)) for _ in range(_JUMBLES)]
    return [_PROSE, "a", " a", "  a ", "\na", *jumbles]

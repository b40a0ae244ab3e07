"""llguidance, through the C interface in its wheel.

Its Python classes hold the GIL while they index a vocabulary, for 0.4 s at Qwen's size, and want an object for each
token. ctypes lets go of the GIL, and passes the tokens as one run of bytes. The layouts are those of llguidance.h.
"""

import ctypes
import re
import weakref
from array import array
from collections.abc import Callable, Iterable
from ctypes import Structure, byref, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError

SPECIAL = b"\xff"
"""Put before a token's bytes, it says that only its id matches it."""
_LIMITS = {"initial_lexer_fuel": 200_000, "max_lexer_states": 5_000, "max_grammar_size": 20_000}


class _TokenizerInit(Structure):
    _fields_ = (
        *(("vocab_size", c_uint32), ("tok_eos", c_uint32), ("token_lens", c_void_p), ("token_bytes", c_void_p)),
        *(("tokenizer_json", c_char_p), ("tokenize_assumes_string", c_bool), ("tokenize_fn", c_void_p)),
        *(("use_approximate_greedy_tokenize_fn", c_bool), ("tokenize_user_data", c_void_p), ("slices", c_void_p)),
        ("later_fields", c_uint64 * 16),
    )


class _Limits(Structure):
    _fields_ = (
        *(("max_items_in_row", c_size_t), ("initial_lexer_fuel", c_uint64), ("step_lexer_fuel", c_uint64)),
        *(("step_max_items", c_size_t), ("max_lexer_states", c_size_t), ("max_grammar_size", c_size_t)),
        *(("precompute_large_lexemes", c_bool), ("verbose_errors", c_bool), ("later_fields", c_uint64 * 16)),
    )


class _MatcherInit(Structure):
    _fields_ = (
        *(("tokenizer", c_void_p), ("log_buffer_level", c_uint32), ("log_stderr_level", c_uint32)),
        *(("ff_tokens_ok", c_bool), ("backtrack_ok", c_bool), ("limits", _Limits)),
    )


_SIGNATURES = {  # the result, then the arguments
    "llg_new_tokenizer": (c_void_p, c_void_p, c_char_p, c_size_t),
    "llg_free_tokenizer": (None, c_void_p),
    "llg_constraint_init_set_defaults": (None, c_void_p, c_void_p),
    "llg_new_matcher": (c_void_p, c_void_p, c_char_p, c_char_p),
    "llg_free_matcher": (None, c_void_p),
    "llg_matcher_get_error": (c_char_p, c_void_p),
    "llg_matcher_compute_mask_into": (c_int32, c_void_p, c_void_p, c_size_t),
    "llg_matcher_consume_token": (c_int32, c_void_p, c_uint32),
}


@cache
def _library() -> ctypes.CDLL:
    import llguidance

    library, init = ctypes.CDLL(str(llguidance._lib.__file__)), _MatcherInit()
    try:
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except AttributeError as error:
        raise TightfitError(f"llguidance {llguidance.__version__} lacks its C interface. Install 1.9.1.") from error
    library.llg_constraint_init_set_defaults(byref(init), None)
    defaults = llguidance.LLParserLimits()
    if any(getattr(init.limits, name) != getattr(defaults, name) for name in [*_LIMITS, "verbose_errors"]):
        raise TightfitError(f"llguidance {llguidance.__version__} has changed its C interface. Install 1.9.1.")
    return library


class TokenTrie:
    """A vocabulary, indexed. One more token follows the last, and stands for the end of the text."""

    def __init__(self, tokens: Iterable[bytes]) -> None:
        library, data, sizes = _library(), array("B"), array("I")
        for token in chain(tokens, [SPECIAL + b"<end>"]):
            data.frombytes(token)
            sizes.append(len(token))
        self.size = len(sizes)
        no_slices = c_void_p()  # they save 3 ms on a string's first mask, and triple the memory
        init = _TokenizerInit(self.size, self.size - 1, sizes.buffer_info()[0], data.buffer_info()[0])
        init.use_approximate_greedy_tokenize_fn, init.slices = True, ctypes.addressof(no_slices)
        error = ctypes.create_string_buffer(512)
        self.handle = library.llg_new_tokenizer(byref(init), error, len(error))
        if not self.handle:
            raise TightfitError(f"llguidance cannot use this tokenizer: {error.value.decode(errors='replace')}")
        weakref.finalize(self, library.llg_free_tokenizer, self.handle).atexit = False


class NativeMatcher:
    """A place in a grammar. It is for one thread at a time."""

    def __init__(self, trie: TokenTrie, lark: str) -> None:
        self._library, self._trie, self._lark = _library(), trie, lark
        self._ids = array("I")
        self._start()

    def allowed(self) -> NDArray[np.bool_]:
        """[trie.size]"""
        words = np.zeros(-(-self._trie.size // 32), "<u4")
        self._step(self._library.llg_matcher_compute_mask_into, words.ctypes.data, words.nbytes)
        return np.unpackbits(words.view(np.uint8), count=self._trie.size, bitorder="little").view(np.bool_)

    def consume(self, id: int) -> None:
        self._step(self._library.llg_matcher_consume_token, id)
        self._ids.append(id)

    def _start(self) -> None:
        init = _MatcherInit()
        self._library.llg_constraint_init_set_defaults(byref(init), self._trie.handle)
        init.log_buffer_level = init.log_stderr_level = 0
        for name, value in {**_LIMITS, "precompute_large_lexemes": False, "verbose_errors": False}.items():
            setattr(init.limits, name, value)
        self._handle = self._library.llg_new_matcher(byref(init), b"lark", self._lark.encode())
        self._free = weakref.finalize(self, self._library.llg_free_matcher, self._handle)
        self._free.atexit = False
        self._check()

    def _step(self, function: Callable[..., int], *arguments: int) -> None:
        """Masks fill the lexer's table with states that the answer never entered. Starting over forgets those."""
        if function(self._handle, *arguments):
            self._free()
            self._start()
            for id in self._ids:
                self._check(self._library.llg_matcher_consume_token(self._handle, id))
            self._check(function(self._handle, *arguments))

    def _check(self, status: int = 0) -> None:
        if (error := self._library.llg_matcher_get_error(self._handle)) or status:
            cause = (error or b"llguidance failed").decode(errors="replace").strip().splitlines()[0]
            raise TightfitError(f"The schema cannot be enforced: {re.sub(r'^at [0-9()]+: ', '', cause):.300}")

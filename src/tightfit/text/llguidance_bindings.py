"""ctypes bindings to the C interface in llguidance's wheel.

llguidance's Python classes hold the GIL while they index a vocabulary, for 0.4 s at Qwen's size, and need an object
for each token. ctypes releases the GIL, and passes all tokens in one buffer. The structs mirror llguidance.h.
"""

import ctypes
import re
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable
from ctypes import Structure, byref, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tightfit.errors import TightfitError
from tightfit.text.grammar_builder import Grammar

SPECIAL_TOKEN_PREFIX = b"\xff"
"""Put before a token's bytes, this tells llguidance that the token matches only by its id, and never as text."""

_PARSER_LIMITS = {"initial_lexer_fuel": 200_000, "max_lexer_states": 5_000, "max_grammar_size": 20_000}
_MASK_WORD_BITS = 32
_ERROR_BUFFER_BYTES = 512
_ERROR_LOCATION = "^at [0-9()]+: "  # a line and column in our grammar, which mean nothing to the user
_COMPILATION_LOCK = threading.Lock()  # the budget has memory for one compilation at a time


class _LlgTokenizerInit(Structure):
    """The C struct that describes a vocabulary."""

    _fields_ = (
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_void_p),
        ("token_bytes", c_void_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", c_void_p),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", c_void_p),
        ("slices", c_void_p),
        ("padding", c_uint64 * 16),  # for fields that later versions append
    )


class _LlgParserLimits(Structure):
    """The C struct that limits the size of a grammar and the work for each token."""

    _fields_ = (
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
        ("padding", c_uint64 * 16),  # for fields that later versions append
    )


class _LlgConstraintInit(Structure):
    """The C struct that holds a new matcher's settings."""

    _fields_ = (
        ("tokenizer", c_void_p),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("limits", _LlgParserLimits),
    )


# Each function's result type, and then its argument types.
_SIGNATURES = {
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
def _load_library() -> ctypes.CDLL:
    """Loads llguidance's shared library, and checks that its C interface is the one that is declared here."""
    import llguidance

    library = ctypes.CDLL(str(llguidance._lib.__file__))
    try:
        for name, (result_type, *argument_types) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype = result_type
            function.argtypes = argument_types
    except AttributeError as error:
        raise TightfitError(f"llguidance {llguidance.__version__} lacks its C interface. Install 1.9.1.") from error

    # If the struct's layout has changed, the defaults that we read from it differ from those of the Python class.
    init = _LlgConstraintInit()
    library.llg_constraint_init_set_defaults(byref(init), None)
    defaults = llguidance.LLParserLimits()
    for name in (*_PARSER_LIMITS, "verbose_errors"):
        if getattr(init.limits, name) != getattr(defaults, name):
            raise TightfitError(f"llguidance {llguidance.__version__} has changed its C interface. Install 1.9.1.")
    return library


class TokenTrie:
    """llguidance's index of a vocabulary. One extra token follows the last, and stands for the end of the text."""

    def __init__(self, tokens: Iterable[bytes]) -> None:
        library = _load_library()
        token_bytes = array("B")
        token_lengths = array("I")
        for token in chain(tokens, [SPECIAL_TOKEN_PREFIX + b"<end>"]):
            token_bytes.frombytes(token)
            token_lengths.append(len(token))
        self.size = len(token_lengths)

        no_slices = c_void_p()  # an empty list: slices save 3 ms on a string's first mask, but triple the memory
        init = _LlgTokenizerInit(
            vocab_size=self.size,
            tok_eos=self.size - 1,
            token_lens=token_lengths.buffer_info()[0],
            token_bytes=token_bytes.buffer_info()[0],
            use_approximate_greedy_tokenize_fn=True,
            slices=ctypes.addressof(no_slices),
        )
        error = ctypes.create_string_buffer(_ERROR_BUFFER_BYTES)
        self.handle = library.llg_new_tokenizer(byref(init), error, len(error))
        if not self.handle:
            raise TightfitError(f"llguidance cannot use this tokenizer: {error.value.decode(errors='replace')}")
        finalizer = weakref.finalize(self, library.llg_free_tokenizer, self.handle)
        finalizer.atexit = False


class NativeMatcher:
    """An llguidance matcher, which is a compiled grammar and a position in it. Only one thread may use it at a time."""

    def __init__(self, trie: TokenTrie, grammar: Grammar) -> None:
        self._library = _load_library()
        self._trie = trie
        self._grammar = grammar
        self._consumed_ids = array("I")
        self._compile()

    def compute_mask(self) -> NDArray[np.bool_]:
        """Returns whether each token may come next, [trie.size]."""
        num_words = (self._trie.size + _MASK_WORD_BITS - 1) // _MASK_WORD_BITS
        bitmask = np.zeros(num_words, "<u4")
        self._call_with_retry(self._library.llg_matcher_compute_mask_into, bitmask.ctypes.data, bitmask.nbytes)
        return np.unpackbits(bitmask.view(np.uint8), count=self._trie.size, bitorder="little").view(np.bool_)

    def consume_token(self, id: int) -> None:
        self._call_with_retry(self._library.llg_matcher_consume_token, id)
        self._consumed_ids.append(id)

    def _compile(self) -> None:
        """Creates the native matcher, at the start of the grammar."""
        init = _LlgConstraintInit()
        self._library.llg_constraint_init_set_defaults(byref(init), self._trie.handle)
        init.log_buffer_level = 0
        init.log_stderr_level = 0
        init.limits.precompute_large_lexemes = False
        init.limits.verbose_errors = False
        for name, value in _PARSER_LIMITS.items():
            setattr(init.limits, name, value)
        init.limits.initial_lexer_fuel += self._grammar.extras.lexer_fuel
        init.limits.max_grammar_size += self._grammar.extras.symbols
        with _COMPILATION_LOCK:
            self._handle = self._library.llg_new_matcher(byref(init), b"lark", self._grammar.lark.encode())
        self._free = weakref.finalize(self, self._library.llg_free_matcher, self._handle)
        self._free.atexit = False
        self._raise_on_error()

    def _call_with_retry(self, function: Callable[..., int], *arguments: int) -> None:
        """Calls a matcher function. If that fails, it rebuilds the matcher, replays the tokens, and tries once more.

        Computing masks fills the lexer's table with states that the answer never entered. A new matcher has none.
        """
        status = function(self._handle, *arguments)
        if status == 0:
            return
        self._free()
        self._compile()
        for id in self._consumed_ids:
            self._raise_on_error(self._library.llg_matcher_consume_token(self._handle, id))
        self._raise_on_error(function(self._handle, *arguments))

    def _raise_on_error(self, status: int = 0) -> None:
        error = self._library.llg_matcher_get_error(self._handle)
        if error or status:
            message = (error or b"llguidance failed").decode(errors="replace")
            cause = re.sub(_ERROR_LOCATION, "", message.strip().splitlines()[0])
            raise TightfitError(f"The schema cannot be enforced: {cause:.300}")

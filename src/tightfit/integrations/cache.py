"""tightfit's compressed KV cache, as a transformers `Cache`."""

from typing import Any, NoReturn

from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from tightfit.errors import TightfitError, check_integer
from tightfit.integrations import attention, rotary
from tightfit.integrations.paged_layer import PagedLayer
from tightfit.kv.codecs import CodecPair
from tightfit.kv.eviction import KVLimit
from tightfit.ops import PAGE_TOKENS

_EXACT_BITS = 16.0
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED_FEATURES = {
    "is_encoder_decoder": "encoder-decoder models",
    "kv_lora_rank": "latent attention",
    "num_kv_shared_layers": "layers that share their keys",
}
"""The config setting that reveals each feature, and the feature's name in a message."""


class TightfitCache(Cache):
    """A compressed KV cache for a transformers model: `model.generate(cache=TightfitCache(model))`.

    The `kv` options are those of `tightfit.load`. With `kv_limit`, the first `system_tokens` are never encoded or
    evicted.

    After `model.set_attn_implementation("tightfit")`, attention runs on the encoded pages. Any other attention gets
    them decoded, one layer at a time.
    """

    def __init__(
        self,
        model: PreTrainedModel | PreTrainedConfig | None = None,
        kv: str = "affine4",
        kv_limit: int | None = None,
        kv_policy: str | None = None,
        kv_window: int | None = None,
        kv_bands: int | None = None,
        system_tokens: int = 0,
    ) -> None:
        if not isinstance(kv, str) or kv.strip().lower() == "auto":
            raise TightfitError(f"kv must name a codec or KEYS/VALUES, such as affine4, not {kv!r:.40}.")
        self._codecs = CodecPair.parse(kv)
        self._limit = KVLimit.from_options(kv_limit, kv_policy, kv_window, kv_bands)
        self._config = None if model is None else _decoder_config(model)
        system_tokens = check_integer("system_tokens", system_tokens, 0)

        self._layers: list[PagedLayer] = []
        if self._config is not None:
            loaded_model = None if isinstance(model, PreTrainedConfig) else model
            self._layers = self._make_layers(loaded_model, self._config, system_tokens)
        elif self._limit:
            raise TightfitError(
                "kv_limit needs the model's rotary frequencies. Pass the model: TightfitCache(model, kv_limit=...)."
            )
        super().__init__(layers=self._layers)  # type: ignore[arg-type]

    @property
    def kv_bytes(self) -> int:
        """The bytes that the cache holds now, exact pages included."""
        return sum(layer.nbytes for layer in self._layers)

    @property
    def kv_bits_per_value(self) -> float:
        """The bits for each value in an encoded page, with its scales and tables.

        It is 16 until the first token shows the size of a head.
        """
        layouts = [pages.layout for layer in self._layers for pages in layer.encoded]
        page_values = PAGE_TOKENS * sum(layout.dim for layout in layouts)
        page_bytes = sum(layout.dtype.itemsize for layout in layouts)
        return 8 * page_bytes / page_values if page_values else _EXACT_BITS

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        """Takes a layer's new keys and values, and returns what the model must pass to its attention.

        "tightfit" attention appends them itself, a page at a time. Any other attention gets the whole layer decoded.
        """
        while len(self._layers) <= layer_idx:  # without a config, the layers are not known in advance
            self._layers.append(PagedLayer(self._codecs))
        layer = self._layers[layer_idx]
        if self._config is not None and self._config._attn_implementation == attention.NAME:
            return attention.UncachedStates(layer, key_states), attention.UncachedStates(layer, value_states)
        if self._limit:
            raise TightfitError(
                "With kv_limit each page of queries sees different keys, which ordinary attention cannot do. Call "
                f'model.set_attn_implementation("{attention.NAME}"), and give TightfitCache that model or model.config.'
            )
        return layer.update(key_states, value_states)

    def crop(self, tokens_to_remove: int) -> None:
        """Refuses to remove any token, since encoding and eviction cannot be undone."""
        if tokens_to_remove:
            self.activate_past_recording()

    def activate_past_recording(self, **kwargs: Any) -> NoReturn:
        raise TightfitError("TightfitCache cannot take tokens back, as crop(), assistants and prompt lookup do.")

    def has_previous_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TightfitError("TightfitCache does not support recurrent (linear_attention) layers.")

    # A recurrent layer may call any of these first.
    get_conv_state = update_conv_state = get_recurrent_state = update_recurrent_state = has_previous_state

    def _make_layers(
        self, model: PreTrainedModel | None, config: PreTrainedConfig, system_tokens: int
    ) -> list[PagedLayer]:
        """Returns a cache layer for each of the model's layers, and refuses types of layer that are not supported."""
        layer_types, _ = get_layer_types_and_kwargs(config)
        unsupported = sorted(set(layer_types) - _SUPPORTED_LAYER_TYPES)
        if unsupported:
            raise TightfitError(f"TightfitCache does not support {' or '.join(unsupported)} layers.")

        frequencies_by_layer: list[Tensor] | list[None] = [None] * len(layer_types)
        if self._limit:
            self._limit.sink_pages(system_tokens)  # raises if the limit is too small for them
            frequencies_by_layer = rotary.frequencies(model, config, layer_types)
        stock_layers = DynamicCache(config=config).layers  # transformers' own, which know their sliding windows
        return [
            PagedLayer(
                self._codecs,
                sliding_window=getattr(stock_layer, "sliding_window", None),
                limit=self._limit,
                system_tokens=system_tokens,
                frequencies=frequencies,
            )
            for stock_layer, frequencies in zip(stock_layers, frequencies_by_layer, strict=True)
        ]


def _decoder_config(model: object) -> PreTrainedConfig:
    """Returns the text decoder's config from a model or a config, and refuses features that are not supported."""
    outer_config = getattr(model, "config", model)
    if not isinstance(outer_config, PreTrainedConfig):
        raise TightfitError(f"TightfitCache takes a transformers model or its config first, not {model!r:.40}.")
    config = outer_config.get_text_config(decoder=True)
    for setting, feature in _UNSUPPORTED_FEATURES.items():
        if getattr(outer_config, setting, None) or getattr(config, setting, None):
            raise TightfitError(f"TightfitCache does not support {feature}, which {outer_config.model_type} has.")
    return config

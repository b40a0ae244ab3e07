"""tightfit's KV cache, as a transformers `Cache`."""

from typing import Any, NoReturn

from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from tightfit.errors import TightfitError, check_integer
from tightfit.integrations import attention, rotary
from tightfit.integrations.layer import PagedLayer
from tightfit.kv.codecs import CodecPair
from tightfit.kv.eviction import KVLimit
from tightfit.ops import PAGE_TOKENS

_UNSUPPORTED = {
    "is_encoder_decoder": "encoder-decoder models",
    "kv_lora_rank": "latent attention",
    "num_kv_shared_layers": "layers that share their keys",
}


class TightfitCache(Cache):
    """For `model.generate(cache=TightfitCache(model))`. The options are those of `tightfit.load`.

    After `model.set_attn_implementation("tightfit")`, attention runs on the codes. Any other attention gets the pages
    decoded, a layer at a time. With `kv_limit`, the first `system_tokens` stay exact for good.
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
        self._codecs, self._limit = CodecPair.parse(kv), KVLimit.of(kv_limit, kv_policy, kv_window, kv_bands)
        self._config = None if model is None else _decoder_config(model)
        self._layers: list[PagedLayer] = []
        system_tokens = check_integer("system_tokens", system_tokens, 0)
        if self._config is not None:
            kinds, _ = get_layer_types_and_kwargs(self._config)
            if others := sorted(set(kinds) - {"full_attention", "sliding_attention"}):
                raise TightfitError(f"TightfitCache does not support {' or '.join(others)} layers.")
            frequencies: list[Tensor] | list[None] = [None] * len(kinds)
            if self._limit:
                self._limit.sink_pages(system_tokens)
                owner = None if isinstance(model, PreTrainedConfig) else model
                frequencies = rotary.frequencies(owner, self._config, kinds)
            for own_layer, turns in zip(DynamicCache(config=self._config).layers, frequencies, strict=True):
                window = getattr(own_layer, "sliding_window", None)
                self._layers.append(PagedLayer(self._codecs, window, self._limit, system_tokens, turns))
        elif self._limit:
            raise TightfitError("kv_limit needs the model's rotary frequencies: TightfitCache(model, kv_limit=...).")
        super().__init__(layers=self._layers)  # type: ignore[arg-type]

    @property
    def kv_bytes(self) -> int:
        """All that is held now, exact pages included."""
        return sum(layer.nbytes for layer in self._layers)

    @property
    def kv_bits_per_value(self) -> float:
        """Of an encoded page, with its scales and tables. It is 16 until the first token shows a head's size."""
        layouts = [codes.layout for layer in self._layers for codes in layer.middle]
        values = PAGE_TOKENS * sum(layout.dim for layout in layouts)
        return 8 * sum(layout.dtype.itemsize for layout in layouts) / values if values else 16.0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, Any]:
        while len(self._layers) <= layer_idx:  # without a config, they are not known in advance
            self._layers.append(PagedLayer(self._codecs))
        layer = self._layers[layer_idx]
        if self._config is not None and self._config._attn_implementation == attention.NAME:
            return attention.Incoming(layer, key_states), attention.Incoming(layer, value_states)
        if self._limit:
            raise TightfitError(
                "With kv_limit each page of queries sees other keys, which ordinary attention cannot do. Call "
                f'model.set_attn_implementation("{attention.NAME}"), and give TightfitCache that model or model.config.'
            )
        return layer.update(key_states, value_states)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            self.activate_past_recording()

    def activate_past_recording(self, **kwargs: Any) -> NoReturn:
        raise TightfitError("TightfitCache cannot take tokens back, as crop(), assistants and prompt lookup do.")

    def has_previous_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TightfitError("TightfitCache does not support recurrent (linear_attention) layers.")

    get_conv_state = update_conv_state = get_recurrent_state = update_recurrent_state = has_previous_state


def _decoder_config(model: object) -> PreTrainedConfig:
    whole = getattr(model, "config", model)
    if not isinstance(whole, PreTrainedConfig):
        raise TightfitError(f"TightfitCache takes a transformers model or its config first, not {model!r:.40}.")
    config = whole.get_text_config(decoder=True)
    for setting, name in _UNSUPPORTED.items():
        if getattr(whole, setting, None) or getattr(config, setting, None):
            raise TightfitError(f"TightfitCache does not support {name}, which {whole.model_type} has.")
    return config

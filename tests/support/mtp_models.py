"""Tiny checkpoints that have a multi-token-prediction head, and that head in torch."""

import json
import shutil

import tiny
import torch
from safetensors.torch import save_file

LAYERS = 3
_DEEPSEEK_NAMES = [f"model.layers.{LAYERS}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
_QWEN_NAMES = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]


def _is_qwen(folder):
    return "qwen" in json.loads((folder / "config.json").read_text())["model_type"]


def save(folder, family):
    """Saves a model of one more layer in `folder / "deeper"`, and the model whose head that layer is in `"model"`."""
    settings = {"num_hidden_layers": LAYERS + 1}
    if types := tiny.FAMILIES[family].get("layer_types"):
        settings["layer_types"] = [*types, "full_attention"]
    if types := tiny.FAMILIES[family].get("indexer_types"):
        settings["indexer_types"] = [*types, "full"]
    deeper = tiny.save(folder / "deeper", family, **settings)
    model = shutil.copytree(deeper, folder / "model")

    config = json.loads((model / "config.json").read_text())
    text_config = config.get("text_config", config)
    text_config |= {key: value[:LAYERS] for key, value in text_config.items() if key.endswith("_types") and value}
    text_config["num_hidden_layers"] = LAYERS
    (model / "config.json").write_text(json.dumps(config))

    tensors = tiny.stored_tensors(model)
    projection, *norms = _QWEN_NAMES if _is_qwen(model) else _DEEPSEEK_NAMES
    if _is_qwen(model):
        for name in [name for name in tensors if f".layers.{LAYERS}." in name]:
            tensors["mtp.layers.0." + name.split(f".layers.{LAYERS}.")[1]] = tensors.pop(name)
    width = text_config["hidden_size"]
    tensors[f"{projection}.weight"] = (0.1 * torch.randn(width, 2 * width)).bfloat16()
    for name in norms:
        tensors[f"{name}.weight"] = (0.2 * torch.randn(width) + (0 if _is_qwen(model) else 1)).bfloat16()
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    return model


class ReferenceHead:
    """The head of a model that `save` wrote. transformers runs the model, and the head's layer."""

    def __init__(self, folder):
        self._model = tiny.oracle(folder)
        self._layer = tiny.oracle(folder.parent / "deeper").get_decoder()
        self._layer.layers = self._layer.layers[LAYERS:]
        self._layer.norm = torch.nn.Identity()
        if types := getattr(self._layer.config, "layer_types", None):
            self._layer.config.layer_types = types[::-1]  # so that the first is that of the layer that is left
        tensors = tiny.stored_tensors(folder)
        names = _QWEN_NAMES if _is_qwen(folder) else _DEEPSEEK_NAMES
        self._projection, *norms = (tensors[f"{name}.weight"].float() for name in names)
        self._embedding_norm, self._hidden_norm, self._final_norm = (norm + _is_qwen(folder) for norm in norms)

    @torch.no_grad()
    def logits(self, ids, draft, first=0):
        """Returns the logits after `ids` and then `draft`, when the head sees the positions from `first` on."""

        def norm(x, weight):
            return torch.nn.functional.rms_norm(x, weight.shape, weight, self._layer.config.rms_norm_eps)

        states = self._model.get_decoder()(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0, first:]
        for count in range(len(draft) + 1):
            embeddings = self._model.get_input_embeddings()(torch.tensor([*ids[first + 1 :], *draft[:count]]))
            joined = torch.cat([norm(embeddings, self._embedding_norm), norm(states, self._hidden_norm)], -1)
            outputs = self._layer(inputs_embeds=(joined @ self._projection.T)[None], use_cache=False).last_hidden_state
            states = torch.cat([states, norm(outputs[0, -1:], self._final_norm)])
        return self._model.lm_head(states[-1]).numpy()

"""Tiny embedding models: encoders, and the files with which sentence-transformers describes any model."""

import json

import tiny
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

ENCODERS = ("bert", "xlm-roberta", "roberta")
WIDTH = 64
START, END, PAD = 0, 1, 5
POSITIONS = 100
TEXTS = ["Hi", "The harbour was dredged in 1871, after a hard winter.", "", "好 😀 <s>", "a" * 90]


def save_encoder(folder, family="bert", maker=transformers.AutoModel, **settings):
    torch.manual_seed(0)
    shape = {"hidden_size": WIDTH, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    shape |= {"vocab_size": tiny.VOCABULARY, "max_position_embeddings": POSITIONS, "pad_token_id": PAD}
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    model = maker.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.normal_(weight.mean() if "Norm" in name else 0, 0.2)
    model.save_pretrained(folder)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", START), ("</s>", END)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def describe(folder, *later, pooling=None, transformer=None, settings=None):
    """Writes modules.json and its files. Each of `later` is a module's kind, its config and its tensors."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config, tensors) in enumerate([("Pooling", pooling or {}, None), *later], 1):
        path = folder / f"{number}_{kind}"
        path.mkdir(exist_ok=True)
        modules.append({"path": path.name, "type": f"sentence_transformers.models.{kind}"})
        if config is not None:
            (path / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors, path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps(transformer or {}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings or {}))
    return folder


NORMALIZE = ("Normalize", None, None)


def framed_ids(text):
    return [START, *tiny.byte_tokenizer().encode(text).ids, END]


def oracle_states(folder, texts_ids):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        return [model(torch.tensor([ids])).last_hidden_state[0] for ids in texts_ids]

"""A tiny checkpoint with a joint-schema head, and what transformers and torch's own modules make of it."""

import json
import math

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer
from torch import nn
from torch.nn.functional import cosine_similarity

FILES = ("joint_head.safetensors", "joint_head_config.json", "joint_schema_model.py")
CONFIG = {"hidden_size": 96, "width": 160, "routing_layers": 2, "layers": 2, "heads": 4, "feedforward": 200}
SYSTEM, YES_NO = "Fill in {every} field.", {"true": "It is.", "false": "It is not."}
SOURCE = f"""
raise SystemExit("This file must never run.")

SYSTEM_PROMPT = ({SYSTEM[:5]!r} {SYSTEM[5:]!r})
DECOY = {{"true": "Outside", "false": "the function"}}


def question_options(question):
    if question["type"] == "noul":
        return {YES_NO!r}
"""


class Evidence(nn.Module):
    def __init__(self, width, heads, feedforward):
        super().__init__()
        self.query_norm, self.memory_norm, self.feedforward_norm = (nn.LayerNorm(width) for _ in range(3))
        self.attention, self.feedforward = nn.MultiheadAttention(width, heads), mlp(width, feedforward, width)

    def forward(self, x, memory):
        memory = self.memory_norm(memory)
        x = x + self.attention(self.query_norm(x), memory, memory)[0]
        return x + self.feedforward(self.feedforward_norm(x))


class Head(nn.Module):
    def __init__(self, hidden_size, width, routing_layers, layers, heads, feedforward):
        super().__init__()
        for name in ("memory", "question", "global", "option_question", "option_context", "option_lexical"):
            self.add_module(f"{name}_projection", nn.Linear(hidden_size, width, bias=False))
        self.hidden_norm, self.type_embedding = nn.LayerNorm(hidden_size), nn.Embedding(3, width)
        self.option_summary_norm, self.field_norm, self.option_norm = (nn.LayerNorm(width) for _ in range(3))
        self.evidence_layers = nn.ModuleList(Evidence(width, heads, feedforward) for _ in range(routing_layers))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, heads, feedforward, 0, "gelu", norm_first=True) for _ in range(layers)
        )
        self.residual_scorer = mlp(4 * width, width, 1)
        self.prior_logit_scale, self.joint_logit_scale, self.residual_gate = (
            nn.Parameter(torch.tensor(value)) for value in (1.5, 2.0, -0.4)
        )

    @torch.no_grad()
    def forward(self, states, rows, fields):
        """`rows` are lm_head's, for each token. A field is a type's id, a span, and its options' spans."""
        h = self.hidden_norm(states)
        memory, g = self.memory_projection(h), h[-1]
        types, spans, option_spans = zip(*fields, strict=True)
        counts, flat = torch.tensor([*map(len, option_spans)]), [span for own in option_spans for span in own]
        q, c, words = (torch.stack([x[at].mean(0) for at in ats]) for x, ats in ((h, spans), (h, flat), (rows, flat)))
        own_q = q.repeat_interleave(counts, 0)
        o = self.option_context_projection(c) + self.option_lexical_projection(words)
        o += self.option_question_projection(own_q)
        for layer in self.evidence_layers:
            o = layer(o, memory)
        f = self.question_projection(q)
        groups = zip(o.split(counts.tolist()), f, strict=True)
        pooled = torch.stack([(own @ f0 / math.sqrt(len(f0))).softmax(0) @ own for own, f0 in groups])
        f += self.option_summary_norm(pooled) + self.global_projection(g) + self.type_embedding(torch.tensor(types))
        for layer in self.layers:
            f = layer(f, memory)
        f, u = self.field_norm(f).repeat_interleave(counts, 0), self.option_norm(o)
        s1, s2 = (scale.exp().clamp(max=100) for scale in (self.prior_logit_scale, self.joint_logit_scale))
        joint = s2 * cosine_similarity(f, u) + self.residual_scorer(torch.cat([f, u, f * u, abs(f - u)], 1))[:, 0]
        return s1 * cosine_similarity(words, own_q + g) + self.residual_gate.sigmoid() * joint


def mlp(inputs, middle, outputs):
    return nn.Sequential(nn.Linear(inputs, middle), nn.GELU(), nn.Identity(), nn.Linear(middle, outputs))


def add_head(folder, dtype=torch.bfloat16, config=CONFIG, **scalars):
    torch.manual_seed(1)
    tensors = Head(**config).state_dict() | {name: torch.tensor(value) for name, value in scalars.items()}
    for weight in (weight for weight in tensors.values() if weight.ndim == 1):
        weight += 0.2 * torch.randn_like(weight)  # left at their defaults, norms and biases hide mistakes
    save_file({name: weight.to(dtype) for name, weight in tensors.items()}, folder / FILES[0])
    (folder / FILES[1]).write_text(json.dumps(config))
    (folder / FILES[2]).write_text(SOURCE)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken(mark, normalized=False) for mark in ("<think>", "</think>", "<tool_call>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def head_of(folder):
    head = Head(**json.loads((folder / FILES[1]).read_text()))
    head.load_state_dict(load_file(folder / FILES[0]))
    return head.eval()


def encode(folder, state, questions):
    """The ids, the fields as `Head` takes them, and each option's question and name. Users' marks are not shielded."""
    tokenizer, ids, fields, names = Tokenizer.from_file(str(folder / "tokenizer.json")), [], [], []

    def put(value):
        compact = json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
        first = len(ids)
        ids.extend(tokenizer.encode(value if isinstance(value, str) else compact).ids)
        return slice(first, len(ids))

    put(f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\nSTATE:\n"), put(state), put("\n\nSCHEMA FIELDS:\n")
    for number, (id, question) in enumerate(questions.items(), 1):
        kind, criteria = question["type"], question.get("criteria", {})
        if kind == "score":
            options = [(str(level), text) for level, text in enumerate(criteria)]
        else:
            options = (YES_NO | criteria).items() if kind == "noul" else sorted(criteria.items())
        put(f"\nFIELD {number}\nID: {id}\nTYPE: {kind}\nINSTRUCTION: ")
        fields.append((["noul", "choice", "score"].index(kind), put(question.get("instructions") or id), spans := []))
        put("\nALLOWED OPTIONS:\n")
        for place, (name, text) in enumerate(options, 1):
            put(f"OPTION {place}: ")
            spans.append(put({"option_id": name} if text is None else {"option_id": name, "description": text}))
            put("\n")
            names.append((id, name))
        put("END FIELD\n")
    put("\n<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nJOINT SCHEMA DECISIONS:")
    return ids, fields, names


def oracle(folder, backbone=None, final_states=None):
    """A function from a record to its logits, by question and option. `final_states` stands in for the backbone's."""
    model, head = tiny.oracle(backbone or folder), head_of(folder)
    assert isinstance(model, transformers.Qwen3_5ForConditionalGeneration)

    @torch.no_grad()
    def logits(state, questions):
        ids, fields, names = encode(folder, state, questions)
        if final_states:
            states = torch.tensor(final_states(ids))
        else:
            states = model.model.language_model(torch.tensor([ids])).last_hidden_state[0]
        found = {id: {} for id in questions}
        for (id, name), logit in zip(names, head(states, model.lm_head.weight[ids], fields).tolist(), strict=True):
            found[id][name] = logit
        return found

    return logits

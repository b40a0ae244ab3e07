"""Checks which answers a grammar accepts."""

import numpy as np
from chat_models import TOOLS, VOCABULARY, WEATHER

STRICT = [{"function": {**WEATHER, "strict": True}}, TOOLS[1]]


def allowed(guide):
    guide.apply_mask(logits := np.zeros(VOCABULARY + 9, np.float32))
    return np.flatnonzero(logits == 0).tolist()


def accepts(prompts, found, text):
    guide = found.new_matcher()
    for id in [*prompts.tokenizer.encode(text), 1]:
        if id not in allowed(guide):
            return False
        guide.accept_token(id)
    return True

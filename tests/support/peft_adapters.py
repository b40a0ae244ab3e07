"""Random LoRA adapters, written by peft."""

import peft
import tiny
import torch

IDS = tiny.unseen_ids(100)
ALL_LINEAR = {"target_modules": "all-linear", "target_parameters": []}


def trained(source, out, **settings):
    """Saves a random adapter, and gives the logits that peft has with it."""
    torch.manual_seed(0)
    model = peft.get_peft_model(tiny.oracle(source), peft.LoraConfig(**{"r": 5, "lora_alpha": 7, **settings}))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(out)
    return tiny.oracle_logits(model.eval(), IDS)

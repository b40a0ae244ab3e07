"""An MoE router in eager torch. It chooses as csrc/routing.cpp does."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tightfit.ops._native import Router, Scoring
from tightfit.ops.operands import RouterInputs


def choose_experts(inputs: RouterInputs, experts: Tensor, weights: Tensor) -> None:
    """Writes each token's experts and their weights, both [tokens, top_k]."""
    router = inputs.router
    logits = inputs.logits.array
    if router.scoring == Scoring.softmax:
        scores = logits.softmax(-1)
        selection_scores = scores if router.top_groups < router.groups else logits
    else:
        scores = logits.sigmoid() if router.scoring == Scoring.sigmoid else softplus(logits).sqrt()
        selection_scores = scores + inputs.bias.array if inputs.bias else scores
    chosen = inputs.experts.array.long() if inputs.experts else _best_experts(router, selection_scores)
    chosen_scores = scores.gather(1, chosen)
    total = chosen_scores.sum(1, keepdim=True) + 1e-20 if router.renormalize else 1
    experts[:] = chosen
    weights[:] = chosen_scores / total * router.scale
    if inputs.expert_scales:
        weights *= inputs.expert_scales.array[0][chosen]


def _best_experts(router: Router, selection_scores: Tensor) -> Tensor:
    if router.top_groups < router.groups:
        grouped = selection_scores.reshape(len(selection_scores), router.groups, -1)
        strengths = grouped.topk(2).values.sum(-1)
        weak_groups = strengths.argsort(descending=True, stable=True)[:, router.top_groups :]
        weak_experts = weak_groups[..., None].expand(-1, -1, grouped.shape[2])
        selection_scores = grouped.scatter(1, weak_experts, -torch.inf).flatten(1)
    return selection_scores.argsort(descending=True, stable=True)[:, : router.top]

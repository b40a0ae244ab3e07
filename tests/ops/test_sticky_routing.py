"""The rule by which sticky routing chooses, for each kind of router."""

from contextlib import closing

import numpy as np
import pytest

from tightfit import ops
from tightfit.platform.arena import Arena, Region

TOKENS = 200
EXPERTS = 16
TOP_K = 4
ARENA_BYTES = 1 << 20
ROUTERS = {
    "softmax": ops.Router(TOP_K, renormalize=True),
    "softmax in groups": ops.Router(TOP_K, renormalize=False, groups=4, top_groups=2),
    "sigmoid": ops.Router(TOP_K, renormalize=True, scoring=ops.Scoring.sigmoid),
    "sigmoid in groups": ops.Router(TOP_K, renormalize=True, scoring=ops.Scoring.sigmoid, groups=4, top_groups=2),
    "sqrt softplus": ops.Router(TOP_K, renormalize=True, scoring=ops.Scoring.sqrt_softplus),
}
SCORES = {
    ops.Scoring.softmax: np.exp,
    ops.Scoring.sigmoid: lambda logits: 1 / (1 + np.exp(-logits)),
    ops.Scoring.sqrt_softplus: lambda logits: np.log1p(np.exp(logits)) ** 0.5,
}
LOGITS = np.random.default_rng(0).normal(size=(TOKENS, EXPERTS)).astype(np.float32)
BIAS = np.random.default_rng(1).normal(0, 0.1, size=(1, EXPERTS)).astype(np.float32)


def choose(router, *, margin, decode):
    """Returns each token's set of experts from the native router, and from sticky routing."""
    arena = Arena(ARENA_BYTES)
    with closing(ops.CpuBackend(arena, ops.Device(ops.instruction_set(sensitive=True), 1, None))) as backend:
        backend.begin(Region(0, ARENA_BYTES))
        logits = ops.start(backend, EXPERTS, [decode] * TOKENS, LOGITS)
        bias = ops.start(backend, EXPERTS, [decode], BIAS)
        routing = ops.Routing(router, logits, bias)
        own = [{expert for expert in range(EXPERTS) if token in routing.choices(expert)[0]} for token in range(TOKENS)]

        choice = ops.StickyChoiceOp(routing.router_inputs, [decode] * TOKENS, margin=margin, is_prediction=False)
        pool = np.full((1, 1, EXPERTS), np.nan, np.float32)
        choice.add(slice(None), backend.states(pool, [(TOKENS, 0, 0, 0)]), 0)
        return own, [set(row) for row in ops.export(choice.out).astype(int).tolist()]


def newly_used(choices):
    """Counts the choices that neither of the two tokens before had made."""
    return sum(len(choices[token] - choices[token - 1] - choices[token - 2]) for token in range(2, TOKENS))


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_a_prompt_gets_the_routers_own_choice(router):
    own, sticky = choose(router, margin=1.0, decode=False)
    assert sticky == own


@pytest.mark.parametrize("margin", [0.2, 0.6])
@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_an_answer_changes_experts_less_often_and_stays_within_the_margin(router, margin):
    own, sticky = choose(router, margin=margin, decode=True)
    assert sticky[0] == own[0]
    assert newly_used(sticky) < newly_used(own)

    scores = SCORES[router.scoring](LOGITS.astype(np.float64))
    biased = scores if router.scoring == ops.Scoring.softmax else scores + BIAS
    group_size = EXPERTS // router.groups
    for token, (own_experts, experts) in enumerate(zip(own, sticky, strict=True)):
        assert len(experts) == TOP_K
        if experts != own_experts:
            gap = biased[token, list(own_experts - experts)].max() - biased[token, list(experts - own_experts)].min()
            assert gap <= margin * scores[token, list(own_experts)].mean() + 1e-6
        assert len({expert // group_size for expert in experts | own_experts}) <= router.top_groups

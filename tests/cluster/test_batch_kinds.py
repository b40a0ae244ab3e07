"""Masks, embeddings, long sequences and a head's drafts cross a cluster, and give the bits of one process."""

import mtp_models
import pytest
import tiny
from clustering import ANSWER, PROMPT, site
from masked_batches import final_states, question_mask

import tightfit
from tightfit.cluster.planner import ClusterModel
from tightfit.config import EngineConfig
from tightfit.engine.loader import create_planner, open_hardware
from tightfit.kv.options import EXACT_KV

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def relays(tmp_path_factory):
    """A model with a multi-token-prediction head, and the address of two relays that run it."""
    folder = tmp_path_factory.mktemp("relays")
    model = mtp_models.save(folder, "deepseek_v3")
    with site(folder) as here:
        last = here.stage(model, "1-2")
        yield model, here.stage(model, "0", "--next", last.address).address


def test_masks_and_a_sequence_that_is_longer_than_a_batch(relays):
    folder, address = relays
    short = question_mask(20, [5, 9], 3)
    long = question_mask(150, [7, 70], 10)
    local = tiny.planner(folder).offline_planner(floats_per_token=0)
    with local.load_runner(local.minimum(256), 256) as runner:
        expected = [final_states(runner, *masks).tobytes() for masks in ([short, short], [long], [long], [short])]

    config = EngineConfig(model=folder, cluster=address)
    with open_hardware(config, whole_process=False) as hardware:
        planner = create_planner(config, hardware)
        model = ClusterModel(planner.membership, planner.spec.weight_map, tiny.VOCABULARY, positions=None, kv=EXACT_KV)
        with model.offline_planner(0, longest_sequence=256).load_runner(budget=0, tokens=100) as runner:
            found = [final_states(runner, *masks).tobytes() for masks in ([short, short], [long], [long], [short])]
    assert found == expected


def test_the_client_runs_a_multi_token_prediction_head(relays, slow_steps):
    folder, address = relays
    with tightfit.load(folder, context=256) as model:
        expected = model.generate(PROMPT, **ANSWER)
    with tightfit.load(folder, context=256, cluster=address, draft="mtp") as model:
        answer = model.generate(PROMPT, **ANSWER)
    assert answer.token_ids == expected.token_ids
    assert answer.stats.drafted_tokens > 0

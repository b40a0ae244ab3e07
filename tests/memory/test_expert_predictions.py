"""How a predicted expert is read depends on how often its part of the ranking has been right."""

from tightfit.memory.expert_predictions import ExpertPredictions
from tightfit.platform.files import ReadPriority

LAYER = 5
RANKING = [7, 3, 9, 1]


def predict(predictions, *, cached=()):
    predictions.add(LAYER, RANKING, is_cached=lambda expert: expert in cached)
    return predictions.worth_reading(LAYER)


def test_each_rank_is_trusted_as_far_as_it_has_been_right_and_can_recover():
    predictions = ExpertPredictions()
    for token in range(400):
        predict(predictions)
        predictions.score(LAYER, {7, 3, 9} if token % 4 else {7, 3, 1})
    assert predictions.worth_reading(LAYER) == []
    assert predict(predictions, cached={7}) == [(3, ReadPriority.LIKELY), (9, ReadPriority.SPECULATIVE)]

    for _ in range(400):
        predict(predictions)
        predictions.score(LAYER, RANKING)
    assert predict(predictions) == [(expert, ReadPriority.LIKELY) for expert in RANKING]

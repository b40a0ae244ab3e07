"""Plain questions with balanced labels, for measuring accuracy. The texts are model-written and model-labelled."""

from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

_GOOD_REVIEWS = [
    "This blender is fantastic. It works perfectly every morning.",
    "I loved this film from start to finish.",
    "Delicious food and friendly service. We will be back.",
    "The best headphones I have ever owned.",
    "A beautiful, moving novel. Highly recommended.",
    "These boots are comfortable and very well made.",
    "Five stars. Setting it up took two minutes and it has been flawless.",
    "My kids adore this game and play it every day.",
    "Excellent value, and it looks even better than in the photos.",
    "The mechanic was quick, honest and cheap.",
    "Superb coffee, rich and smooth.",
    "I am so happy with this mattress. I sleep like a baby.",
]
_BAD_REVIEWS = [
    "This blender is junk. It broke after two days.",
    "I hated this film and walked out halfway.",
    "Cold, tasteless food and a surly waiter. Never again.",
    "The worst headphones I have ever owned.",
    "A tedious, badly written novel. Do not bother.",
    "These boots hurt my feet and fell apart in a month.",
    "One star. It would not even switch on.",
    "My kids were bored by this game within minutes.",
    "A waste of money, and it looks nothing like the photos.",
    "The mechanic was slow, dishonest and overpriced.",
    "Horrible coffee, bitter and stale.",
    "I regret buying this mattress. My back aches every morning.",
]
_REQUESTS = {
    "alarm": ["Wake me up at six tomorrow.", "Set an alarm for half past seven."],
    "weather": ["Will it rain this afternoon?", "How cold will it be on Sunday?"],
    "music": ["Play some jazz.", "Put on my favourite album."],
    "directions": ["How do I get to the station?", "Find the fastest route to the airport."],
    "recipe": ["How do I make pancakes?", "What can I cook with rice and eggs?"],
    "translation": ["How do you say 'thank you' in Greek?", "Put this sentence into Spanish."],
    "shopping": ["Order more toothpaste.", "Buy a pack of batteries."],
    "call": ["Phone my sister.", "Ring the dentist."],
}


def plain_records() -> list[Json]:
    """Returns reviews with a choice of two and a yes or no, and requests with a choice of eight."""
    sentiment = {"type": "choice", "instructions": "Is this review positive or negative?", "criteria": ["positive", "negative"]}
    satisfied = {"type": "noul", "instructions": "The reviewer is satisfied."}
    intent = {"type": "choice", "instructions": "What does the user want?", "criteria": list(_REQUESTS)}
    return [
        *_records("sentiment", sentiment, {"positive": _GOOD_REVIEWS, "negative": _BAD_REVIEWS}),
        *_records("satisfied", satisfied, {"true": _GOOD_REVIEWS, "false": _BAD_REVIEWS}),
        *_records("intent", intent, _REQUESTS),
    ]


def _records(name: str, question: Json, texts_by_label: Mapping[str, Sequence[str]]) -> list[Json]:
    return [
        {"state": text, "questions": {name: question}, "labels": {name: label}}
        for label, texts in texts_by_label.items()
        for text in texts
    ]

"""Plain questions with balanced labels, for measuring accuracy. The texts are model-written and model-labelled."""

from collections.abc import Mapping, Sequence
from typing import Any

Json = dict[str, Any]

_GOOD_REVIEWS = [
    "This kettle is brilliant. It boils fast and looks great.",
    "A wonderful series. I could not stop watching.",
    "The pasta was superb and the waiter was charming.",
    "Easily the best backpack I have bought.",
    "Crisp sound and a battery that lasts for days. Love it.",
    "A joy to read, with characters I really cared about.",
    "The plumber came on time and did a perfect job.",
    "Soft, warm and worth every penny.",
]
_BAD_REVIEWS = [
    "This kettle is rubbish. It leaks and smells of plastic.",
    "A boring series. I gave up after one episode.",
    "The pasta was soggy and the waiter ignored us.",
    "Easily the worst backpack I have bought.",
    "Tinny sound and a battery that dies in an hour. Hate it.",
    "A chore to read, with flat characters and no plot.",
    "The plumber came late and flooded the kitchen.",
    "Scratchy, thin and not worth half the price.",
]
_COMPLAINTS = {
    "dentist": ["I have a terrible toothache.", "One of my fillings fell out."],
    "mechanic": ["My car will not start.", "The brakes squeal whenever I stop."],
    "plumber": ["The kitchen sink is blocked.", "A pipe has burst under the bath."],
    "vet": ["My dog has stopped eating.", "Our rabbit is limping."],
    "lawyer": ["My neighbour is suing me.", "I need someone to draw up a will."],
    "barber": ["My hair has grown far too long.", "My beard needs a trim."],
}
_PETS = {
    "cats": ["Our kitten purrs all night.", "The tabby is scratching the sofa again."],
    "dogs": ["The puppy barks at the postman.", "My poodle loves long walks."],
    "other": ["The meeting starts at nine.", "I repainted the garage."],
}


def plain_records() -> list[Json]:
    """Returns reviews with a choice of two, a choice of six, and a choice with an option for all the rest."""
    return [
        *_choices(
            "review", "Is this review positive or negative?", {"positive": _GOOD_REVIEWS, "negative": _BAD_REVIEWS}
        ),
        *_choices("trade", "Who can help?", _COMPLAINTS),
        *_choices("pet", "What is this about?", _PETS),
    ]


def _choices(name: str, instructions: str, texts_by_label: Mapping[str, Sequence[str]]) -> list[Json]:
    question = {"type": "choice", "instructions": instructions, "criteria": list(texts_by_label)}
    return [
        {"state": text, "questions": {name: question}, "labels": {name: label}}
        for label, texts in texts_by_label.items()
        for text in texts
    ]

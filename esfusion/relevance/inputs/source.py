"""Where grades came from, and whether they can name a winner."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import permutations
from typing import NamedTuple

from esfusion.stats.wording import listed

_LEAST_AGREEMENT = 0.7  # chance gives 0.5. With two grades that are equally common, this is a kappa of 0.4


class Source(NamedTuple):
    sentences: Sequence[str] = ()
    doubt: str | None = None  # why they name no winner, as the end of a headline


CLICKS = Source(
    (
        "The grades come from clicks. A hit that was not shown could get none, so they favour the ranking that was "
        "served, and any that is fitted to it.",
        "To find a winner, run an experiment, or have the hits graded.",
    ),
    "clicks favour what was shown",
)


def source_of(place: object, grades: Iterable[tuple[float, str | None]]) -> Source:
    """Describes the grades in a file or another place. Each comes with the model that gave it, if one did."""
    given = Counter(grades)
    labelled = Counter({key: count for key, count in given.items() if key[1]})
    if not labelled:
        return Source([f"The grades come from {place}."])
    which = "They are" if labelled == given else f"{labelled.total():,} of the {given.total():,} are"
    models = listed(sorted({str(model) for _, model in labelled}))
    sentence = f"The grades come from {place}. {which} model-labelled, by {models}."
    # The ranking with the most hits would win.
    is_blind = labelled.total() >= 10 and len({grade for grade, _ in given}) == 1
    return Source([sentence], "the model gives every hit the same grade" if is_blind else None)


def checked(source: Source, pairs: Sequence[tuple[float, float]]) -> Source:
    """Adds how a model's grades agree with people's. Each pair is one hit's two grades, the people's first.

    Their scales may differ, so what decides is the order: of two hits that people graded differently, how often the
    model prefers the same one, with a tie as half. If people gave only one grade, it is the share of equal decisions.
    """
    if not pairs:
        return source._replace(sentences=[*source.sentences, "No grades by people overlap them, to check them by."])
    agreement = sum((theirs > 0) == (ours > 0) for theirs, ours in pairs) / len(pairs)
    sentence = f"People graded {len(pairs):,} of those hits too. Agreement on which are relevant is {agreement:.0%}"
    orders = Counter[float]()
    for (better, many), (worse, more) in permutations(Counter(pairs).items(), 2):
        if better[0] > worse[0]:
            orders[0.5 if better[1] == worse[1] else better[1] > worse[1]] += many * more
    if orders:
        agreement = sum(credit * count for credit, count in orders.items()) / orders.total()
        sentence += f", and on which of two is better {agreement:.0%}, where chance gives 50%"
    doubt = "the model's grades agree poorly with people's" if agreement < _LEAST_AGREEMENT else source.doubt
    return Source([*source.sentences, f"{sentence}."], doubt)

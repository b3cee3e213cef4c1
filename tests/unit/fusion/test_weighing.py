"""`auto` trusts a leg as far as it knows something about the query."""

import numpy as np
import pytest

from esfusion.config.profile import BUILT_IN
from esfusion.fusion.neighbours import packed
from esfusion.fusion.rule import leg_rules
from esfusion.fusion.weighing import wording_in
from esfusion.ranking.fuse import Ranked, fuse, head_of, screen
from esfusion.ranking.refine import Evidence, refine
from esfusion.request.search import Leg, traits_of
from esfusion.request.text import Text
from esfusion.tuning.study import FACTORS, fit_weight

AUTO, DOCUMENTS, DIMENSIONS, SEEDS = BUILT_IN["auto"], 500, 64, range(20)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def search(seed, words_know=False, model_knows=False):
    """Returns lexical scores, documents' vectors and a query's vector. Only a leg that knows finds document 0."""
    rng = np.random.default_rng(seed)
    topics = rng.normal(size=(20, DIMENSIONS))
    vectors = unit(topics[np.arange(DOCUMENTS) % 20] + 1.5 * rng.normal(size=(DOCUMENTS, DIMENSIONS)))
    lexical = 5 + rng.exponential(0.5, DOCUMENTS)
    lexical[0] = 25 if words_know else 5
    return lexical, vectors, unit(vectors[0] * model_knows + 0.08 * rng.normal(size=DIMENSIONS))


def ranked(lexical, vectors, query, score_of=lambda cosines: (1 + cosines) / 2, tells_vector=True, text="a few words"):
    knn = {"knn": {"vec": {"vector": query.tolist()}}} if tells_vector else {"neural": {"vec": {"query_text": "a"}}}
    traits = traits_of([Leg({"match": {"text": text}}, text=Text(text, ["text"])), Leg(knn)])
    lists = [
        Ranked(name, {int(at): float(scores[at]) for at in np.argsort(-scores)[:50]}, None)
        for name, scores in (("lexical", lexical), ("knn", score_of(vectors @ query)))
    ]
    fused = fuse(AUTO, "", screen(AUTO, lists, traits, leg_rules(AUTO.rule, ["lexical", "knn"], ())), {})
    head = head_of(AUTO, fused, traits)
    sources = {
        key: {"text": text if lexical[key] == lexical.max() > 3 * lexical.mean() else "something else"}
        for key in head.keys
    }
    return refine(AUTO, fused, traits, head, Evidence(sources, {}, {key: packed([vectors[key]]) for key in head.keys}))


def knn_share(result):
    return result.parts[1].weight / sum(part.weight for part in result.parts)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_leg_that_knows_outweighs_the_one_that_guesses(seed):
    by_words, by_model = ranked(*search(seed, words_know=True)), ranked(*search(seed, model_knows=True))
    assert next(iter(by_words.scores)) == next(iter(by_model.scores)) == 0
    assert knn_share(by_words) < 0.5 < knn_share(by_model)
    assert all(part.ranked.notes["why"] for part in by_words.parts)


@pytest.mark.parametrize("seed", SEEDS)
def test_no_boost_or_model_changes_the_order_by_its_scale_alone(seed):
    lexical, vectors, query = search(seed, model_knows=True)
    usual = ranked(lexical, vectors, query)

    def crowded(rows):  # as e5's vectors are, whose cosines are all near 1
        return unit(np.concatenate([rows, np.full((*rows.shape[:-1], 1), 3.0)], axis=-1))

    other = ranked(40 * lexical, crowded(vectors), crowded(query), score_of=lambda cosines: 7 * cosines + 9)
    assert list(other.scores)[:10] == list(usual.scores)[:10]
    assert knn_share(other) == pytest.approx(knn_share(usual), abs=1e-3)


@pytest.mark.parametrize("seed", SEEDS[:5])
def test_a_leg_whose_vector_only_the_cluster_knows_is_weighed_by_its_hits(seed):
    result = ranked(*search(seed, model_knows=True), tells_vector=False)
    assert next(iter(result.scores)) == 0
    assert list(result.scores.values()) == sorted(result.scores.values(), reverse=True)
    assert result.parts[1].ranked.notes["why"].startswith("its hits are")


def test_one_weight_moves_further_and_more_surely_with_more_queries():
    rng, logs = np.random.default_rng(0), np.log(FACTORS)

    def fits(count, slope):
        slopes = rng.normal(slope, 0.04, (200, count, 1))
        return np.mean([fit_weight(0.5 + each * logs - 0.007 * logs**2)[:2] for each in slopes], axis=0)

    (few, unsure), (many, sure) = fits(10, -0.02), fits(200, -0.02)
    assert np.exp(-0.02 / 0.014) < many < few < 1
    assert 0.5 < unsure < 0.95 < sure
    assert fit_weight(np.full((20, len(FACTORS)), 0.5)).factor == pytest.approx(1)


def test_wording_finds_stems_inside_identifiers_and_pairs_in_order():
    texts = ["def is_readonly(path)", "ФАЙЛЫ only read", "a readonly file", "nothing \ud83d", ""]
    words, pairs, *_ = wording_in(texts, "Readonly file? файлы")
    assert (words > 0).tolist() == [True, True, True, False, False]
    assert words[2] > words[1] > words[0]  # a word that fewer hits hold counts for more
    assert (pairs > 0).tolist() == [False, False, True, False, False]
    assert not wording_in(texts, "?").words.any()
    assert wording_in(["a file", "a file" * 1000, ""], "file").has_text.tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("query", "text", "share"),
    [
        ("red hat", "a covered porch that leaks", 0),
        ("red hat", "reduce the hatch", 0),
        ("oak table", "a portable cloak", 0),
        ("red hat", "Hats (red), and more", 1),
        ("oak table", "«Tables» of oak", 1),
        ("50 gallon", "Tank, 50-gallon", 1),
        ("5 gallon", "a 50 gallon tank", 0.6),
        ("5 gallon", "a 1.5 gallon jug", 0.6),
        ("3 inch", "3/4 inch pipe", 0.5),
        ("3/4 inch", "pipe, 3/4 inch", 1),
        ("2x4", "a stud of 2 x 4", 1),
        ("华为", "新款华为手机", 1),
        ("怎样才能让房间暖和", "怎样才能让孩子睡觉", 0.5),
    ],
)
def test_a_text_holds_a_word_only_where_one_of_its_own_words_starts_so(query, text, share):
    assert wording_in([text], query).share[0] == pytest.approx(share, abs=0.1)


@pytest.mark.parametrize("text", ["怎样才能让房间暖和起来", "部屋を暖める方法を教えて", "วิธีทำให้ห้องอุ่นขึ้น"])
def test_a_sentence_without_spaces_is_not_taken_for_a_brand(text):
    legs = search(0, model_knows=True)
    unspaced, spaced = (list(ranked(*legs, text=each).scores)[:10] for each in (text, f"{text[:4]} {text[4:]}"))
    assert (unspaced[0], unspaced) == (0, spaced)

import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from esfusion.config.models import EmbedderSpec, Passages
from esfusion.drive import drive
from esfusion.models.embedder import Embedder
from esfusion.vectors.passages import cut
from tests.indices import WORDS

SERVICE = EmbedderSpec(url="http://127.0.0.1:1", max_bytes=300, document_prefix="passage: ")


def passages(text, spec=SERVICE, title="", **options):
    (spans,) = drive(cut(spec, Passages(**options), [(title, text)]), None)
    return spans


def sentences(count, seed=1):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 12))).capitalize() + "." for _ in range(count)]


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["word ", "Ende. ", "\n", " " * 70, "x" * 130, "\u4e2d\u6587" * 9, "\u3002", "\ud83d"]),
        max_size=60,
    )
)
def test_passages_are_in_order_fit_the_limits_and_leave_out_only_space(parts):
    text = "".join(parts)
    spans = passages(text, characters=120, overlap=30)
    assert spans == sorted(spans)
    for start, end in spans:
        assert 0 < end - start <= 120
        assert len(("passage: " + text[start:end]).encode(errors="replace")) <= 300
    covered = {place for start, end in spans for place in range(start, end)}
    assert all(letter.isspace() or place in covered for place, letter in enumerate(text))


@pytest.mark.parametrize("overlap", [0, 60])
def test_passages_end_with_a_sentence_and_overlap_as_asked(overlap):
    text = " ".join(sentences(100))
    spans = passages(text, overlap=overlap)
    assert all(text[start].isupper() and text[end - 1] == "." for start, end in spans)
    assert {after[0] < before[1] for before, after in pairwise(spans)} == {overlap > 0}


@pytest.mark.parametrize("is_even", [False, True])
def test_an_edit_changes_only_the_passages_near_it(is_even):
    changed = []
    for seed in range(20):
        old = [f"{seed} {n:03} {'word ' * 18}ends." for n in range(150)] if is_even else sentences(300, seed)
        texts = [" ".join(each) for each in (old, [*old[:5], "A sentence is put in.", *old[5:]])]
        before, after = ({text[start:end] for start, end in passages(text, overlap=40)} for text in texts)
        changed.append(len(after - before))
    assert len(after) > 50
    assert sum(changed) / 20 < 5
    assert max(changed) < len(after) / 5


def test_a_local_models_passages_fit_its_tokens():
    spec = EmbedderSpec(model="Xenova/all-MiniLM-L6-v2", max_tokens=32, document_prefix="passage: ", timeout=60)
    text = " ".join(sentences(20)) + " " + "9x7-" * 100 + " " + "\u4e2d" * 100
    embedder = Embedder(spec)
    assert embedder.count_cut_short([text, "short"]) == 1
    assert embedder.count_cut_short([text[start:end] for start, end in passages(text, spec)]) == 0


def test_a_passage_leaves_room_for_its_title():
    text, title = " ".join(sentences(40)), "t" * 80
    assert 150 < max(end - start for start, end in passages(text, title=title)) <= 300 - len(f"passage: {title}\n")


@pytest.mark.not_quick
def test_chinese_passages_overlap_about_as_much_as_english_ones():
    spec, rng = EmbedderSpec(model="Xenova/all-MiniLM-L6-v2", timeout=60), random.Random(0)
    chinese = "".join("".join(rng.choices("中文大学生日本人口水", k=rng.randint(10, 40))) + "。" for _ in range(300))
    for text in (chinese, " ".join(sentences(600))):
        assert 1.05 < sum(end - start for start, end in passages(text, spec)) / len(text) < 1.3

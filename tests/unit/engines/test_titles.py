import pytest

from esfusion.engines.titles import title_and_text


@pytest.mark.parametrize(
    ("source", "fields", "shown"),
    [
        ({"body": "B b", "title": "T"}, ["title", "body"], ("T", "B b")),
        ({"body": "B b", "title": "T"}, ["body"], ("T", "B b")),
        ({"url": "https://a.example/long/path", "body": "B b", "title": "T"}, ["title"], ("T", "B b")),
        ({"Headline": "T", "story": "B b"}, ["all_text"], ("T", "B b")),
        ({"headline": "T"}, [], ("T", "")),
        ({"name": "N", "title": " ", "about": "B b"}, ["*"], ("N", "B b")),
        ({"productName": "T", "about": "B b"}, ["about", "productName.english"], ("T", "B b")),
        ({"author_name": "A", "about": "B b"}, ["about"], ("", "B b")),
        ({"title_en": "T", "subtitle": "S", "about": "B b"}, ["about"], ("T", "B b")),
        ({"text": "B b", "metadata": {"title": "T"}}, ["text"], ("T", "B b")),
        ({"title": None, "tags": ["a", "b"], "price": 3, "vec": [0.1]}, ["tags"], ("", "a b")),
        ({"name": "red-boots-2", "post_title": "Red boots", "body": "B b"}, ["body"], ("Red boots", "B b")),
        ({"name": "boots", "post_title": "Boots", "body": "B b"}, ["body"], ("Boots", "B b")),
        ({"name": "numpy", "body": "B b"}, ["body"], ("numpy", "B b")),
        ({}, ["title"], ("", "")),
    ],
)
def test_a_title_is_found_by_its_name_and_left_out_of_the_text(source, fields, shown):
    assert title_and_text(source, fields) == shown

import pytest

from esfusion.vectors.recipe import without_markup


@pytest.mark.parametrize(
    "text", ["Add a <style> element or <b>inline</b> CSS", "<p>if x <y the engine stops", "a <!-- starts a comment"]
)
def test_a_text_that_leaves_markup_open_loses_nothing(text):
    assert without_markup(text) == text

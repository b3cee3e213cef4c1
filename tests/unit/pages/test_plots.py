import math
from xml.etree import ElementTree

import pytest

from esfusion.errors import EsfusionError
from esfusion.pages.page import table, tag, write_page
from esfusion.pages.plots import Estimate, Point, intervals, scatter, svg_file

HOSTILE = '</svg><b a="1">&'


def parsed(plot):
    return ElementTree.fromstring(plot.figure())


def texts(plot):
    return [each.text for each in parsed(plot).iter("text")]


def test_a_point_lies_where_the_axes_say():
    plot = scatter("Quality", "Median ms", "nDCG", [Point(5, 0.2, "a"), Point(20, 0.6, "b")])
    assert texts(plot) == ["0", "5", "10", "15", "20", "Median ms", "nDCG", "0.2", "0.3", "0.4", "0.5", "0.6", "b", "a"]
    places = [(each.get("cx"), float(each.get("cy"))) for each in parsed(plot).iter("circle")]
    assert places == [("25.00%", plot.height), ("100.00%", 0)]


def test_labels_of_equal_points_cover_neither_each_other_nor_the_axis():
    plot = scatter("", "", "", [Point(0, 0, "a"), Point(0, 0, "b"), Point(0, 0, "c")])
    lines = [float(each.get("y")) for each in parsed(plot).iter("text") if each.get("class") == "name"]
    assert lines == [plot.height - 30, plot.height - 15, plot.height]


def test_an_interval_without_an_end_reaches_the_edge():
    plot = intervals("", "Gain", [Estimate("a", 0.02, -0.02, math.inf)], percent=True)
    assert texts(plot) == ["-2%", "-1%", "0%", "1%", "2%", "Gain", "a"]
    *_, interval = parsed(plot).iter("line")
    assert (interval.get("x1"), interval.get("x2")) == ("0.00%", "100.00%")


def test_text_stays_text():
    plot = scatter(HOSTILE, HOSTILE, HOSTILE, [Point(1, 1, HOSTILE)])
    for markup in (plot.figure(HOSTILE), svg_file([plot]), table(HOSTILE, [[HOSTILE] * 2] * 2)):
        root = ElementTree.fromstring(markup)
        assert HOSTILE in root.itertext()
        assert not [each for each in root.iter() if each.tag.endswith("b")]


def test_a_page_that_fails_halfway_leaves_the_old_one(tmp_path):
    def body():
        yield tag("p", "new")
        raise OSError(28, "No space left on device")

    write_page(tmp_path / "page.html", "Title", [tag("p", "old")])
    with pytest.raises(EsfusionError, match="No space left"):
        write_page(tmp_path / "page.html", "Title", body())
    assert [("<p>old</p>" in path.read_text()) for path in tmp_path.iterdir()] == [True]

"""The pages of `compare` and `tune`, in a real browser. tests/security runs them on a secured cluster too."""

import re

import pytest
from playwright.sync_api import expect

from tests.playground.using import chromium, type_in
from tests.reports.shop import ARABIC, NAMES, QUERIES

FEW = QUERIES[:10]
WEIGHTS = {"meaning": [0, 1], "words": [1, 0]}
# The left edge of a word in an element's text.
PLACE_OF = """(element, word) => {
  const range = new Range(), at = element.textContent.indexOf(word);
  range.setStart(element.firstChild, at); range.setEnd(element.firstChild, at + word.length);
  return range.getBoundingClientRect().left;
}"""


def assert_fits_a_phone(page):
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    boxes = page.locator("svg text").evaluate_all("texts => texts.map(text => text.getBoundingClientRect().toJSON())")
    assert boxes
    assert [box for box in boxes if box["height"] < 12 or box["left"] < 0 or box["right"] > 400] == []


class Pages:
    @pytest.fixture(scope="class")
    @classmethod
    def browser(cls):
        with chromium() as browser:
            yield browser.new_context()

    @pytest.fixture
    def page(self, browser):
        with browser.new_page() as page:
            problems = []
            page.on("pageerror", lambda error: problems.append(error))
            yield page
            assert problems == []

    @pytest.fixture(scope="class")
    @classmethod
    def usual_report(cls, shop):
        path = shop.save(".html")
        shop.compare(shop.judgments(queries=FEW), "--profiles", "lexical,auto,rrf", "--html", path)
        return path.as_uri()

    @pytest.fixture
    def report(self, page, usual_report):
        page.goto(usual_report)
        expect(page.locator(".hit").first).to_be_visible()
        return page

    @pytest.fixture
    def compare(self, page, shop):
        def compare(*words, **more):
            path = shop.save(".html")
            result = shop.compare(*words, "--html", path, **more)
            page.goto(path.as_uri())
            expect(page.locator("h1")).to_have_text(result["headline"])
            return result

        return compare

    def test_each_hit_has_its_own_title_text_and_grade_though_two_indices_share_ids(self, report, shop):
        report.select_option("#right", label="knn alone")
        type_in(report, "#find", NAMES[5])
        expect(report.locator("#query")).to_contain_text(NAMES[5])
        seen = {}
        for hit in report.locator(".hit").all():
            id_, side = re.fullmatch(rf"\d+\. (\S+) in {shop.name}-(\w+)", hit.locator(".id").inner_text()).groups()
            assert hit.locator(".title").inner_text() == f"{side.title()} ware {id_.replace('-', '.')}"
            assert hit.locator(".text").inner_text().startswith(f"{side} ")
            assert ("unjudged" in hit.inner_text()) == (side == "old")
            seen.setdefault(id_, set()).add(side)
        assert {"new", "old"} in seen.values()
        expect(report.locator(".hit .title").first).to_have_css("font-weight", "650")

    def test_after_back_the_list_follows_the_controls(self, report):
        report.select_option("#left", label="rrf")
        report.select_option("#right", label="knn alone")
        report.select_option("#order", "Losses first")
        report.locator("#list button").nth(3).click()
        expect(report.locator("#query")).to_contain_text(report.locator("[aria-current] bdi").inner_text())
        before = report.locator(".explorer").inner_text()
        report.goto("about:blank")
        report.go_back()
        expect(report.locator("#order")).to_have_value("Losses first")
        expect(report.locator("#right option:checked")).to_have_text("knn alone")
        expect(report.locator("#tally")).to_contain_text("of knn alone less rrf")
        expect(report.locator(".explorer")).to_have_text(before, use_inner_text=True)

    def test_find_ignores_accents_and_takes_words_in_any_order(self, report):
        for typed in ("cafe", "heat slabs", " SLABS  Café ", "اسود"):
            type_in(report, "#find", typed)
            expect(report.locator("#list bdi")).to_have_text([QUERIES[typed == "اسود"]])
        type_in(report, "#find", "heat waves")
        expect(report.locator("#query")).to_have_text("No query matches.")

    def test_right_to_left_text_with_latin_words_reads_from_the_right(self, report):
        type_in(report, "#find", "iphone")
        expect(report.locator("#query")).to_contain_text(ARABIC)
        for text in (report.locator("#query bdi"), report.locator("#list bdi")):
            places = [text.evaluate(PLACE_OF, word) for word in QUERIES[1].split()]
            assert places == sorted(places, reverse=True)

    def test_on_a_phone_labels_keep_their_size_and_a_hit_opens(self, report):
        assert_fits_a_phone(report)
        hit = max(report.locator(".hit").all(), key=lambda hit: len(hit.text_content()))
        is_whole = "text => text.scrollHeight <= text.clientHeight"
        assert not hit.locator(".text").evaluate(is_whole)
        hit.locator("summary").press("Enter")
        assert hit.locator(".text").evaluate(is_whole)
        assert hit.locator(".text").inner_text().endswith(" end")

    @pytest.mark.parametrize("judged", [True, False])
    def test_a_failing_profile_is_the_headline_and_its_failures_are_no_differences(self, compare, page, shop, judged):
        queries = QUERIES[:20]
        data = (
            shop.judgments(f"{shop.name}-old", (1,) * 6, queries) if judged else shop.save(".txt", "\n".join(queries))
        )
        # With no say for the vectors, the two rank alike wherever both answer.
        config = shop.config("mostly_down", profiles={"words": {"method": "rrf", "weights": [1, 0]}})
        result = compare(data, "--profiles", "lexical,words", "--cutoff", 3, config=config)
        assert result["headline"] == "13 of words's 20 searches failed (65%)"
        expect(page.locator(".evidence").first).to_contain_text("n = 7" if judged else "shares 100% of its hits")
        expect(page.locator("#list button").first).to_contain_text("failed")
        type_in(page, "#find", "failed")
        expect(page.locator("#list button")).to_have_count(13)
        expect(page.locator("#tally")).to_contain_text("0 worse. Left out" if judged else "0 differ. Left out")
        expect(page.locator("#list button", has_text="failed")).to_have_count(13)
        assert result["most_different"] == []
        if judged:
            words, lexical = (result["profiles"][name] for name in ("words", "lexical"))
            assert (words["difference"]["mean"], words["nDCG@3"] < lexical["nDCG@3"] / 2) == (0, True)

    def test_when_the_baseline_wins_the_headline_names_it(self, compare, shop):
        config = shop.config(profiles={name: {"method": "rrf", "weights": each} for name, each in WEIGHTS.items()})
        result = compare(shop.judgments(queries=FEW), "--profiles", "meaning,lexical,words", config=config)
        assert result["headline"] == "meaning is better than lexical"

    @pytest.mark.usually_on  # only the secured cluster, since it is slow
    def test_tune_writes_a_page_and_compare_knows_the_queries_that_it_fitted_on(self, compare, page, shop):
        out, path = shop.save(".yaml"), shop.save(".html")
        printed = shop.run("tune", shop.judgments(queries=QUERIES[:32]), "--out", out, "--html", path)
        page.goto(path.as_uri())
        expect(page.locator("h1")).to_have_text("tuned is better than lexical")
        expect(page.locator("#summary tr:has(td:text-is('yes')) th")).to_have_text(["fixed settings"])
        assert "fitted_on" not in page.inner_text("body")
        for row in page.locator("#summary tr").all_inner_texts():
            assert row.split() in [line.split() for line in printed.splitlines()]
        expect(page.get_by_role("img", name="nDCG@10 against Median latency in ms")).to_contain_text("tuned")
        expect(page.get_by_role("img", name="Gain in nDCG@10")).to_contain_text("tuned")
        assert_fits_a_phone(page)

        options = ("--profiles", "auto,tuned")
        seen = compare(shop.judgments(queries=FEW), *options, config=out)
        assert seen["headline"] == "tuned was fitted on these queries, so they overstate its gain over lexical alone"
        others = compare(shop.judgments(queries=[f"one {name}" for name in NAMES[:10]]), *options, config=out)
        assert (others["headline"], "fitted" in others["verdict"]) == ("tuned is better than lexical alone", False)


@pytest.mark.usually_on("opensearch")
class TestOnEachEngine(Pages):
    pass

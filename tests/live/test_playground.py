import base64
import json
import re
import shutil
import subprocess
import threading

import pytest
import urllib3
import yaml
from playwright.sync_api import expect, sync_playwright

from benchmarks.proxy import running_proxy
from esfusion.cli import main
from esfusion.config import Config
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.register import _BUILT_IN
from esfusion.proxy.playground.routes import is_on
from esfusion.relevance.inputs.dataset import read_dataset
from tests.embedders import near_origin
from tests.engines import unavailable
from tests.entries import Failed, http
from tests.indices import ids
from tests.tap import tapping

UI = "/_esfusion/ui"
MARKUP = '</script><img src=x onerror="document.title=1"><b>fox</b>'
AWKWARD = """=fox it's "a" $(exit 1) `x` ${HOME} \\ é😀"""
# "fox" matches the first 20, the shortest best. Its vector is nearest to the last.
DOCS = [
    {
        "_id": f"d {n}",
        "title": f"Title {n}",
        "text": f"{'fox' if n < 20 else 'vixen'}{' filler' * n}",
        "vec": [30 - n, 1],
    }
    for n in range(30)
] + [{"_id": "=<i>1</i>", "title": MARKUP, "text": MARKUP + " fox fox fox", "vec": [0.5, 1]}]
# The page is the same on every engine, so only the tests of what the server asks run on all of them.
on_one_engine = pytest.mark.parametrize("engine", ["opensearch"], indirect=True)


def config_for(index):
    rule = {"index": index, "text_fields": ["title", "text"], "vector_field": "vec", "embedder": "secret-embedder"}
    return {
        "embedders": {"secret-embedder": {"function": "tests.embedders:near_origin"}},
        "profiles": {"secret-profile": {"method": "rrf", "weights": {"lexical": 2, "knn": 1}}},
        "rules": [rule],
    }


@pytest.fixture(scope="module")
def index(engine, make_index):
    return make_index(engine, DOCS, shared="playground", properties={"title": {"type": "text"}})


@pytest.fixture(scope="module")
def _served(engine, index, tmp_path_factory):
    config = tmp_path_factory.mktemp("playground") / "config.yaml"
    config.write_text(yaml.safe_dump(config_for(index)))
    with tapping(engine.url) as tap, running_proxy("--upstream", tap.url, "--config", config) as proxy:
        yield proxy.url, tap


@pytest.fixture
def relay(_served):
    yield _served[1]
    _served[1].reset()


@pytest.fixture
def proxy(_served):
    return _served[0]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        unavailable("needs chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Also checks that no script failed, and that the page asked nobody but its proxy."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems, fetched = context.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
        assert problems == []
        assert [url for url in fetched if not re.match(rf"http://127\.0\.0\.1:\d+{UI}", url)] == []


def names(page, column):
    return page.locator(f".column.{column} .name")


def titles(response):
    return [hit["_source"]["title"] for hit in response["hits"]["hits"]]


def searched(proxy, index, fusion, text="fox"):
    query = {"multi_match": {"query": text, "fields": ["title", "text"]}}
    return http(proxy, "POST", f"/{index}/_search", {"query": query, "fusion": fusion})


def asked(proxy, index, **more):
    return http(proxy, "POST", f"{UI}/search", {"index": index, "query": "fox", **more})


@on_one_engine
def test_the_columns_follow_the_controls_and_the_url_holds_them(page, proxy, index):
    page.goto(f"{proxy}{UI}/")
    page.fill("#query", "fox")
    expect(names(page, "fused")).to_have_text(titles(searched(proxy, index, "auto")))
    expect(names(page, "lexical")).to_have_text(titles(searched(proxy, index, "native")))
    expect(names(page, "vector")).to_have_text([MARKUP, *(f"Title {n}" for n in range(29, 20, -1))])
    expect(page.locator(".column.lexical rect")).to_have_count(21)

    page.select_option("#method", "method:rrf")
    expect(page.locator("#normalize")).to_be_disabled()
    for slider, value in {"k": "2", "vector": "2.5", "depth": "12"}.items():
        page.fill(f"#{slider}", value)
    wanted = titles(searched(proxy, index, {"method": "rrf", "k": 2, "weights": [1, 2.5], "depth": 12}))
    assert wanted != titles(searched(proxy, index, "auto"))
    expect(names(page, "fused")).to_have_text(wanted)
    expect(page).to_have_url(re.compile("depth=12"))
    page.reload()
    expect(names(page, "fused")).to_have_text(wanted)
    expect(page.locator("#vector")).to_have_value("2.5")
    expect(page.locator(".column.vector rect")).to_have_count(12)

    page.check("#native")
    expect(names(page, "native")).to_have_count(10)
    page.click("#reset")
    expect(page.locator("#method")).to_have_value("profile:auto")


@on_one_engine
def test_a_hit_is_traced_opened_and_marked_by_keyboard_and_its_html_stays_text(page, proxy, index):
    page.emulate_media(color_scheme="dark")
    page.goto(f"{proxy}{UI}#q=fox&method=rrf&k=1&lexical=1&vector=2")
    page.locator(".column.vector summary").first.focus()
    expect(page.locator(".hit.traced .name")).to_have_text([MARKUP] * 3)
    for key in ("ArrowRight", "Enter", "r"):
        page.keyboard.press(key)
    expect(page.locator(".column.fused details[open] tr.vector td")).to_have_text(["1", re.compile(r"0\.\d+"), "1.000"])
    expect(page.locator(".column.fused details[open]")).to_contain_text(MARKUP + " fox fox fox")
    expect(page.locator(".mark[aria-pressed=true]")).to_have_count(3)
    page.keyboard.press("ArrowDown")
    expect(page.locator(".column.lexical .beyond")).to_have_text("Not among these 21: Title 29")
    expect(page.locator(".column.fused .down").first).to_contain_text("▼")
    assert (page.locator("img, b, i").count(), page.title()) == (0, "esfusion playground")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 26)")


@on_one_engine
def test_a_late_answer_never_replaces_a_newer_one(page, proxy, relay):
    release = threading.Event()
    relay.before = lambda seen: b'"filler"' in seen.body and release.wait(20) and None
    with page.expect_request("**/search") as slow:
        page.goto(f"{proxy}{UI}#q=filler")
    page.fill("#query", "vixen")
    expect(page.locator("#snippet")).to_contain_text("playground")
    with page.expect_request_finished(lambda request: request == slow.value):
        release.set()
    page.click("text=curl")
    expect(page.locator("#snippet")).to_contain_text("vixen")
    expect(names(page, "lexical").first).to_have_text("Title 20")


@on_one_engine
def test_exported_marks_are_judgments_for_compare_and_tune(page, proxy, index, engine, tmp_path, capsys, monkeypatch):
    queries = [AWKWARD, *(f"fox {n}" for n in range(4))]
    page.goto(proxy + UI)
    for count, query in enumerate(queries, start=1):
        page.fill("#query", query)
        page.press("#query", "Enter")
        expect(page.locator("#results")).to_be_visible()
        expect(page.locator(".mark[aria-pressed=true]")).to_have_count(0)
        page.locator(".column.vector .mark").first.click()
        expect(page.locator("#marked")).to_contain_text(f"for {count} quer")
    page.reload()
    with page.expect_download() as download:
        page.click("#export")
    download.value.save_as(file := tmp_path / download.value.suggested_filename)
    assert read_dataset(file).judgments == {query: {DOCS[-1]["_id"]: 1} for query in queries}

    class Embedder:
        def embed(self, texts):
            return near_origin(texts)

    monkeypatch.setattr("esfusion.cli.queries.embedder_for", lambda *_: Embedder())
    common = [str(file), "--url", engine.url, "--index", index]
    assert main(["compare", *common, "--profiles", "rrf,auto", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["profiles"]["auto"]["nDCG@10"] > 0
    assert main(["tune", *common, "--out", str(tmp_path / "tuned.yaml")]) == 0


@pytest.mark.usually_on("opensearch", "elasticsearch")
def test_each_copied_snippet_gives_the_fused_column(page, proxy, index, engine, tmp_path):
    page.goto(f"{proxy}{UI}#method=combmnz&normalize=zscore&lexical=0.4&vector=1&depth=15")
    page.fill("#query", AWKWARD)
    expect(names(page, "fused")).to_have_count(10)
    shown, copied = names(page, "fused").all_text_contents(), {}
    for name in ("yaml", "curl", "python"):
        page.click(f"#formats [value={name}]")
        page.click("#copy")
        expect(page.locator("#copied")).to_have_text("Copied")
        copied[name] = page.evaluate("navigator.clipboard.readText()")
    assert titles(json.loads(subprocess.check_output(copied["curl"], shell=True))) == shown
    exec(copied["python"], program := {})
    program["client"].close()
    assert titles(program["response"]) == shown
    assert program["body"]["query"]["multi_match"]["query"] == AWKWARD
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({"embedders": config_for(index)["embedders"]}) + copied["yaml"])
    with running_proxy("--upstream", engine.url, "--config", config) as other:
        assert titles(http(other.url, "POST", f"/{index}/_search", {"query": program["body"]["query"]})) == shown


def test_every_setting_on_offer_fuses_and_agrees_with_the_legs(proxy, index):
    setup = http(proxy, "GET", f"{UI}/setup")
    assert setup["profiles"] == ["auto", "secret-profile"]
    # Other tests register methods in this process, which the proxy does not have.
    assert (_BUILT_IN & set(COMBINERS)) - set(setup["methods"]) == {"learned"}
    choices = [{"profile": name} for name in setup["profiles"]] + [{"method": name} for name in setup["methods"]]
    for fusion in choices + [{"method": "combsum", "normalize": name} for name in setup["normalizers"]]:
        lists = asked(proxy, index, fusion=fusion)["lists"]
        assert [json.loads(hit["key"])[1] for hit in lists["fused"][:10]] == ids(searched(proxy, index, fusion))
        for hit in lists["fused"] if fusion.get("method") != "cascade" else ():
            for name, leg in zip(("lexical", "vector"), hit["legs"], strict=True):
                assert not leg["rank"] or lists[name][leg["rank"] - 1]["key"] == hit["key"], fusion
    assert asked(proxy, index, fusion={"profile": "secret-profile"})["setting"]["lexical"] == 2


def test_compat_stands_in_where_the_cluster_cannot_fuse(page, proxy, index, relay):
    own = asked(proxy, index, native=True)["lists"]["native"]
    assert any(b'"hybrid"' in seen.body or b'"rrf"' in seen.body for seen in relay.seen)
    refusal = (400, {"error": {"type": "parsing_exception", "reason": "unknown query"}})
    relay.before = lambda seen: (b'"hybrid"' in seen.body or b'"rrf"' in seen.body) and refusal
    stand_in = asked(proxy, index, native=True)["lists"]["native"]
    assert [hit["score"] for hit in stand_in] == pytest.approx([hit["score"] for hit in own])
    page.goto(f"{proxy}{UI}#q=fox&native=1")
    expect(page.locator(".column.native h2")).to_contain_text("compat stands in")


@on_one_engine
def test_a_visitor_whom_the_cluster_refuses_learns_nothing_of_the_config(proxy, index, relay):
    for status in (401, 403):
        relay.before = lambda seen, status=status: (status, {"error": {"type": "security_exception", "reason": "no"}})
        body = {"index": index, "query": "fox", "fusion": {"profile": "unknown"}}
        search = urllib3.request("POST", f"{proxy}{UI}/search", json=body)
        setup = urllib3.request("GET", f"{proxy}{UI}/setup")
        assert search.status == status
        assert setup.status == 401 if status == 401 else setup.json() == {"indices": []}
        assert not re.search(f"secret|{index}", (search.data + setup.data).decode())


@on_one_engine
def test_the_browser_is_asked_for_credentials_and_every_search_carries_them(browser, proxy, relay, monkeypatch):
    password = "Basic " + base64.b64encode(b"ann:open sesame").decode()
    relay.before = lambda seen: seen.headers.get("authorization") != password and (401, {"error": "who are you?"})
    send_response = relay.RequestHandlerClass.send_response

    def challenging(handler, status):
        send_response(handler, status)
        if status == 401:
            handler.send_header("WWW-Authenticate", 'Basic realm="cluster"')

    monkeypatch.setattr(relay.RequestHandlerClass, "send_response", challenging)
    with browser.new_context(http_credentials={"username": "ann", "password": "open sesame"}) as context:
        page = context.new_page()
        page.goto(f"{proxy}{UI}#q=fox&native=1")
        expect(page.locator(".hit")).to_have_count(40)
    assert [seen.headers.get("authorization") for seen in relay.seen] == [None] + [password] * (len(relay.seen) - 1)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"fusion": {"rerank": {"with": "x"}}}, "fusion.rerank: unknown setting"),
        ({"fusion": {"depth": 0}}, "fusion.depth"),
        ({"fusion": {"profile": "native"}}, "no settings to try"),
        ({"embedder": "x"}, "embedder: unknown setting"),
        ({"query": "?!"}, "a letter or a digit"),
        ({"index": "test-no such/index"}, "no such index"),
    ],
)
@on_one_engine
def test_a_wrong_search_is_refused_with_its_cause(proxy, index, more, reason):
    with pytest.raises(Failed, match=reason):
        asked(proxy, **{"index": index} | more)


@on_one_engine
def test_only_json_is_taken_and_only_covered_indices_are_searched(proxy, index, five):
    with pytest.raises(Failed, match="406"):
        http(proxy, "POST", f"{UI}/search", {"index": index, "query": "fox"}, headers={"content-type": "text/plain"})
    for target in (five, f"{index},{five}"):
        with pytest.raises(Failed, match="no rule"):
            asked(proxy, target)
    assert "default-src 'none'" in urllib3.request("GET", proxy + UI).headers["content-security-policy"]


@on_one_engine
def test_without_a_rule_the_page_shows_one_and_a_pattern_asks_for_the_index(page, connect, engine, index):
    page.goto(connect("proxy", engine.url, engine.is_opensearch).url + UI)
    expect(page.locator("#no-rule pre")).to_be_visible()
    assert yaml.safe_load(page.inner_text("#no-rule pre")).keys() == {"embedders", "rules"}
    page.goto(connect("proxy", engine.url, engine.is_opensearch, config_for("test-playground-*"), False).url + UI)
    expect(page.locator("#index")).to_be_focused()
    page.fill("#query", "fox")
    expect(page.locator("#problem")).to_have_text("Name the index to search.")
    page.fill("#index", "test-playground-none*")
    page.press("#index", "Enter")
    expect(page.locator("#problem")).to_contain_text("no index that this caller may search matches")
    page.fill("#index", index)
    page.press("#index", "Enter")
    expect(page.locator(".hit")).to_have_count(30)


def test_the_playground_is_on_by_default_only_on_loopback(connect, engines):
    hosts = {"127.0.0.1": True, "::1": True, "localhost": True, "0.0.0.0": False, "::": False, "proxy.example": False}
    assert {host: is_on(Config(host=host)) for host in hosts} == hosts
    assert is_on(Config(host="0.0.0.0", playground=True))
    off = connect("proxy", engines("opensearch"), True, {"playground": False}, keep=False)
    for path in (UI, f"{UI}/setup", f"{UI}/page.js"):
        with pytest.raises(Failed, match="playground is off"):
            off.request("GET", path)

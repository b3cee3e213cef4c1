"""The playground's view of one query, and who may use it."""

import base64
import json
import re
import subprocess
import sys
import threading
import uuid
from itertools import pairwise

import pytest
import urllib3
import yaml
from playwright.sync_api import expect

from esfusion.cli import main
from esfusion.clients.cluster import Cluster
from esfusion.config import Config
from esfusion.config.file import load_config
from esfusion.config.settings import read_config
from esfusion.corpus.staging import delete_index
from esfusion.fusion.combine import COMBINERS
from esfusion.fusion.lists import _BUILT_IN
from esfusion.proxy.playground.routes import CALLS, is_on
from esfusion.proxy.playground.setting import setting_of
from esfusion.proxy.playground.snippets import commands, steps_to_serve
from esfusion.routing import Fuser
from tests.entries import Failed, http
from tests.indices import ids
from tests.playground.using import AWKWARD, DOCS, MARKUP, UI, copied, exported, follow, names, searched, titles, type_in

# The page is the same on every engine, so only the tests of what the proxy asks usually run on several.
on_one_engine = pytest.mark.usually_on("opensearch")
on_both_kinds = pytest.mark.usually_on("opensearch", "elasticsearch")
DOWN = (503, {"error": {"type": "cluster_block_exception", "reason": "the cluster is down"}})


def asked(proxy, index, **more):
    return http(proxy, "POST", f"{UI}/search", {"index": index, "query": "fox", **more})


@on_both_kinds
def test_the_columns_follow_the_controls_and_the_url_holds_them(page, proxy, index):
    page.goto(f"{proxy}{UI}/")
    type_in(page, "#query", "fox")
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
def test_a_late_answer_never_replaces_a_newer_one(page, proxy, tap):
    release = threading.Event()
    tap.before = lambda seen: b'"filler"' in seen.body and release.wait(20) and None
    with page.expect_request("**/search") as slow:
        page.goto(f"{proxy}{UI}#q=filler")
    type_in(page, "#query", "vixen")
    expect(names(page, "lexical").first).to_have_text("Title 20")
    with page.expect_request_finished(lambda request: request == slow.value):
        release.set()
    page.click("text=curl")
    expect(page.locator("#snippet")).to_contain_text("vixen")
    expect(names(page, "lexical").first).to_have_text("Title 20")


@on_one_engine
def test_while_the_cluster_hangs_the_page_says_so_and_nothing_acts_on_the_old_query(page, proxy, tap):
    page.goto(f"{proxy}{UI}#q=fox")
    expect(names(page, "fused")).to_have_count(10)
    star, release = page.locator(".mark").first.bounding_box(), threading.Event()
    tap.before = lambda seen: release.wait(20) and None
    type_in(page, "#query", "vixen")
    page.mouse.click(star["x"] + 10, star["y"] + 10)
    expect(page.locator("#waiting")).to_have_text("Searching…")
    expect(page.locator("#waiting")).to_have_css("opacity", "1")
    expect(page.locator("#results")).to_have_css("opacity", "0.3")
    expect(page.locator("#results[inert] #snippet")).to_have_count(1)
    expect(page.locator("#export")).to_be_disabled()
    release.set()
    expect(page.locator("#waiting")).to_be_hidden()
    expect(page.locator("#results:not([inert]) .lexical .name").first).to_have_text("Title 20")


@on_one_engine
def test_a_page_that_opens_in_an_outage_recovers_and_so_does_a_search(page, proxy, tap):
    page.clock.install()
    tap.before = lambda seen: DOWN
    page.goto(f"{proxy}{UI}#q=fox")
    expect(page.locator("#connecting")).to_contain_text("503. Trying again")
    tap.before = None
    page.clock.fast_forward(2000)
    expect(names(page, "fused")).to_have_count(10)
    expect(page.locator("#connecting")).to_be_hidden()

    tap.before = lambda seen: DOWN
    type_in(page, "#query", "vixen")
    expect(page.locator("#problem")).to_have_text("the cluster is down. Trying again…")
    tap.before = None
    page.clock.fast_forward(2000)
    expect(names(page, "lexical").first).to_have_text("Title 20")
    expect(page.locator("#problem")).to_be_hidden()


@on_both_kinds
def test_a_degraded_search_is_shown_as_the_proxy_answers_it_is_not_judged_and_recovers(page, serve, index):
    proxy = serve(embedders={"secret-embedder": {"function": "tests.embedders:origin"}})
    answer = searched(proxy, index, text="broken fox")
    assert answer["fusion"]["failed_legs"] == ["knn"]
    page.goto(f"{proxy}{UI}#q=broken+fox&native=1")
    expect(names(page, "fused")).to_have_text(titles(answer))
    expect(names(page, "lexical")).to_have_text(titles(answer))
    expect(page.locator(".column.fused .problem")).to_contain_text("degraded, since the embedder is down")
    expect(page.locator(".column.vector .problem")).to_contain_text("Failed")
    page.locator(".column.fused summary").first.click()
    expect(page.locator("details[open] tr.lexical td").first).to_have_text("1")
    with pytest.raises(Failed, match="cannot be judged"):
        http(proxy, "POST", f"{UI}/pool", {"index": index, "query": "broken fox", "top": 5})
    serve()
    expect(page.locator(".column .problem")).to_have_count(0)
    expect(names(page, "vector")).to_have_count(10)


@on_one_engine
def test_under_a_rule_that_serves_lexical_the_page_shows_that_list_and_says_why(page, serve, index):
    proxy = serve({"profile": "lexical"})
    page.goto(f"{proxy}{UI}#q=fox")
    expect(page.locator(".column.fused .problem")).to_contain_text("the rule has the profile lexical")
    expect(names(page, "fused")).to_have_text(titles(searched(proxy, index)))
    page.select_option("#method", "profile:auto")
    expect(page.locator(".column.fused .problem")).to_have_count(0)
    expect(names(page, "fused")).to_have_text(titles(searched(proxy, index, "auto")))


@on_one_engine
def test_after_the_demo_the_page_opens_on_the_users_own_index(page, proxy, index):
    page.goto(proxy + UI)
    page.evaluate(
        "name => localStorage.setItem(name, '{\"grade\": 1}')", 'esfusion grade ["esfusion-demo","q",null,"1"]'
    )
    for fragment in ("", "#view=judgments", "#index=esfusion-demo&q=fox"):
        page.goto("about:blank")
        page.goto(proxy + UI + fragment)
        expect(page.locator("#index")).to_have_value(index)


@on_one_engine
def test_the_title_is_the_field_that_load_was_given(page, serve, engine, tmp_path):
    (table := tmp_path / "wares.csv").write_text("id,label,name,text\n7,Fox mask,ACME,A mask of a fox.\n")
    name = f"test-titled-{uuid.uuid4().hex[:8]}"
    proxy = serve({"index": name, "text_fields": ["text"], "vector_field": "embedding"})
    rule = {"index": name, "text_fields": ["text"], "vector_field": "embedding", "embedder": "e"}
    config = {"upstream": engine.url, "embedders": {"e": {"function": "tests.embedders:near_origin"}}, "rules": [rule]}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    assert (
        main(["load", str(table), "--index", name, "--title-field", "label", "--config", str(tmp_path / "c.yaml")]) == 0
    )
    try:
        page.goto(f"{proxy}{UI}#q=fox")
        expect(page.locator(".name")).to_have_text(["Fox mask"] * 3)
    finally:
        delete_index(Cluster(engine.url), name)


@on_one_engine
def test_a_star_is_on_one_document_and_is_kept_across_tabs(page, serve, engine, make_index, tmp_path):
    twins = [make_index(engine, [{"_id": "1", "title": name, "text": "fox", "vec": [0, 1]}]) for name in "AB"]
    url = f"{serve({'index': twins})}{UI}#q=fox&index={','.join(twins)}"
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(url)
        expect(names(tab, "fused")).to_have_count(2)
    star = ".column.fused .hit:has(.name:text-is('{}')) .mark".format
    page.click(star("A"))
    expect(page.locator(".column.fused [aria-pressed=true]")).to_have_count(1)
    expect(other.locator(star("A"))).to_have_attribute("aria-pressed", "true")
    other.click(star("B"))
    expect(page.locator(".column.fused [aria-pressed=true]")).to_have_count(2)
    page.click(star("B"))
    # A tab that has not heard of a star yet shows it empty. A click there means to set it.
    other.locator(star("A")).evaluate("star => { star.ariaPressed = false; star.click(); }")
    assert exported(page, tmp_path) == [{"query": "fox", "index": twins[0], "doc_id": "1", "rating": 1}]


@on_one_engine
def test_rank_chips_agree_with_the_columns(page, serve):
    profiles = {"floored": {"floor": {"lexical": 99, "knn": 0.1}}, "deduped": {"dedup_by": "product"}}
    proxy = serve(profiles=profiles)
    for setting in ("method=cascade", "profile=floored", "profile=deduped"):
        with page.expect_response("**/search") as answer:
            page.goto(f"{proxy}{UI}#q=fox&{setting}")
        expect(page.locator("#results:not([inert]) .fused h2")).to_contain_text(setting.partition("=")[2])
        lists = {name: [hit["key"] for hit in hits] for name, hits in answer.value.json()["lists"].items()}
        wanted = [
            re.compile(rf"^{leg[0].upper()} {lists[leg].index(key) + 1 if key in lists[leg] else '–'}( |$)")  # noqa: RUF001
            for key in lists["fused"][:10]
            for leg in ("lexical", "vector")
        ]
        expect(page.locator(".column.fused .chip")).to_have_text(wanted)
        assert lists["vector"][0] in lists["fused"][:10]


@on_one_engine
def test_each_leg_shows_its_weight_and_under_auto_why(page, proxy, index):
    page.goto(f"{proxy}{UI}#q=fox")
    legs = searched(proxy, index, {"profile": "auto", "explain": True})["fusion"]["legs"]
    expect(page.locator(".weight")).to_have_text([f"Weight {round(leg['weight'], 2):g}: {leg['why']}." for leg in legs])
    type_in(page, "#query", "XK-4711")
    expect(page.locator(".column.fused .top")).to_contain_text("The query is a code")
    type_in(page, "#query", "fox")
    page.press("#query", "Enter")
    page.select_option("#method", "profile:secret-profile")
    expect(page.locator(".weight")).to_have_text(["Weight 2", "Weight 1"])


@on_one_engine
def test_back_goes_to_the_previous_search_and_not_to_each_letter(page, proxy):
    page.goto(proxy + UI)
    for text in ("fo", "fox", "vix", "vixen"):
        with page.expect_response("**/search"):
            type_in(page, "#query", text)
    expect(names(page, "lexical").first).to_have_text("Title 20")
    page.go_back()
    expect(page.locator("#query")).to_have_value("fox")
    expect(names(page, "lexical").first).to_have_text(MARKUP)
    page.go_forward()
    expect(names(page, "lexical").first).to_have_text("Title 20")


@on_one_engine
def test_sliders_have_names_and_tab_follows_the_screen_at_400_px(page, proxy):
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(f"{proxy}{UI}#q=fox&method=rrf")
    page.locator(".mark").first.click()
    for name in ("k", "Lexical weight", "Vector weight", "Depth"):
        expect(page.get_by_role("slider", name=name, exact=True)).to_have_count(1)
    page.locator("#views button").first.focus()
    stops, where = [], "[document.activeElement.id, document.activeElement.getBoundingClientRect().bottom + scrollY]"
    while not page.locator("#formats [value=yaml]:focus").count():
        page.keyboard.press("Tab")
        stops.append(page.evaluate(where))
        assert len(stops) <= 18
    assert [name for name, _ in stops].index("export") < 5
    bottoms = [bottom for _, bottom in stops]
    assert all(later > earlier - 10 for earlier, later in pairwise(bottoms))
    expect(page.locator(".column").first).to_have_attribute("data-list", "fused")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


@on_one_engine
@pytest.mark.parametrize("title", ["title", "headline"])
def test_a_title_is_set_apart_though_only_the_body_is_searched(page, serve, engine, make_index, title):
    own = make_index(engine, [{"_id": "7", title: "Foxes in town", "body": "A fox was seen.", "vec": [0, 1]}])
    page.goto(f"{serve({'index': own, 'text_fields': ['body']})}{UI}#q=fox")
    expect(page.locator(".name")).to_have_text(["Foxes in town"] * 3)
    expect(page.locator(".text")).to_have_text(["A fox was seen."] * 3)


@on_one_engine
def test_the_copied_curl_and_python_give_the_fused_column(page, proxy):
    page.goto(f"{proxy}{UI}#method=combmnz&normalize=zscore&lexical=0.4&vector=1&depth=15")
    type_in(page, "#query", AWKWARD)
    expect(names(page, "fused")).to_have_count(10)
    shown, code = names(page, "fused").all_text_contents(), {}
    for name in ("curl", "python"):
        page.click(f"#formats [value={name}]")
        code[name] = copied(page, page.locator("#snippet li"))
    assert titles(json.loads(subprocess.check_output(code["curl"], shell=True))) == shown
    # With -S, no package is installed.
    printed = subprocess.check_output([sys.executable, "-S", "-c", code["python"]], text=True).splitlines()
    title_of = {doc["_id"]: doc["title"] for doc in DOCS}
    assert [title_of[line.rpartition(" ")[0]] for line in printed] == shown


@on_one_engine
def test_doing_as_the_yaml_says_serves_that_list_each_time(page, serve, process, index):
    proxy = serve({"embed_writes": True}, profiles=None)
    for setting in ("method=rrf&k=2&lexical=1&vector=3", "method=combmnz&lexical=0&vector=1", "profile=auto"):
        before = titles(searched(proxy, index))
        with page.expect_response("**/search"):
            page.goto(f"{proxy}{UI}#q=fox&{setting}")
        expect(names(page, "fused")).not_to_have_text(before)
        shown = names(page, "fused").all_text_contents()
        follow(page, "#snippet", process)
        assert titles(searched(proxy, index)) == shown != before
    assert load_config(process.config_file).rules[1].text.embed_writes
    page.reload()
    expect(page.locator("#snippet")).to_contain_text("already serves auto")


def test_the_demo_gets_a_whole_config_and_a_remote_visitor_no_path_or_address(tmp_path):
    rule = {"index": "docs", "text_fields": ["text"], "vector_field": "vec", "embedder": "mini"}
    given = {"embedders": {"mini": {"model": "Xenova/all-MiniLM-L6-v2"}}, "rules": [rule]}
    file = tmp_path / "config.yaml"
    file.write_text(
        steps_to_serve(setting_of(Fuser(read_config(given)).call("docs"), {"method": "rrf", "k": 3}), "mine")[0].code
    )
    config = load_config(file)
    assert config.profiles[config.rules[0].profile].rule.k == 3
    assert config.rules[0].text == read_config(given).rules[0].text

    file.write_text(yaml.safe_dump(given | {"listen": "0.0.0.0:9201", "upstream": "http://inner.example:9200"}))
    call = Fuser(load_config(file)).call("docs")
    told = str([commands(call, {}, 5), steps_to_serve(setting_of(call, {"method": "rrf"}), "mine")])
    assert "config.yaml" in told
    assert not re.search(f"inner|{tmp_path}", told)


@on_one_engine
def test_a_method_that_is_tried_keeps_what_the_rule_says_apart_from_the_ranking(serve, index):
    proxy = serve({"profile": "deduped"}, profiles={"deduped": {"dedup_by": "product"}})
    assert "dedup_by: product" in str(asked(proxy, index, fusion={"method": "rrf"})["snippets"]["yaml"])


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


@on_both_kinds
def test_compat_stands_in_where_the_cluster_cannot_fuse(page, proxy, index, tap):
    own = asked(proxy, index, native=True)["lists"]["native"]
    assert any(b'"hybrid"' in seen.body or b'"rrf"' in seen.body for seen in tap.seen)
    refusal = (400, {"error": {"type": "parsing_exception", "reason": "unknown query"}})
    tap.before = lambda seen: (b'"hybrid"' in seen.body or b'"rrf"' in seen.body) and refusal
    stand_in = asked(proxy, index, native=True)["lists"]["native"]
    assert [hit["score"] for hit in stand_in] == pytest.approx([hit["score"] for hit in own])
    page.goto(f"{proxy}{UI}#q=fox&native=1")
    expect(page.locator(".column.native h2")).to_contain_text("compat stands in")


@on_one_engine
def test_a_visitor_whom_the_cluster_refuses_learns_nothing_of_the_config(proxy, index, tap):
    for status in (401, 403):
        tap.before = lambda seen, status=status: (status, {"error": {"type": "security_exception", "reason": "no"}})
        body = {"index": index, "query": "fox", "fusion": {"profile": "unknown"}}
        search = urllib3.request("POST", f"{proxy}{UI}/search", json=body)
        setup = urllib3.request("GET", f"{proxy}{UI}/setup")
        assert search.status == status
        assert setup.status == 401 if status == 401 else setup.json() == {"indices": []}
        assert not re.search(f"secret|{index}", (search.data + setup.data).decode())
        judged = {"top": 5, "queries": [{"query": "fox", "rankings": {}, "grades": {}}]}
        forms = {"search": {"query": "fox"}, "pool": {"query": "fox", "top": 5}, "verdict": judged}
        forms |= {"commands": {"top": 5}, "import": {"name": "a.txt", "data": ""}, "workbook": {"judgments": []}}
        for name in CALLS:
            assert urllib3.request("POST", f"{proxy}{UI}/{name}", json=forms[name] | {"index": index}).status == status


@on_one_engine
def test_the_browser_is_asked_for_credentials_and_every_search_carries_them(browser, proxy, tap, monkeypatch):
    password = "Basic " + base64.b64encode(b"ann:open sesame").decode()
    tap.before = lambda seen: seen.headers.get("authorization") != password and (401, {"error": "who are you?"})
    send_response = tap.RequestHandlerClass.send_response

    def challenging(handler, status):
        send_response(handler, status)
        if status == 401:
            handler.send_header("WWW-Authenticate", 'Basic realm="cluster"')

    monkeypatch.setattr(tap.RequestHandlerClass, "send_response", challenging)
    with browser.new_context(http_credentials={"username": "ann", "password": "open sesame"}) as context:
        page = context.new_page()
        page.goto(f"{proxy}{UI}#q=fox&native=1")
        expect(page.locator(".hit")).to_have_count(40)
    assert [seen.headers.get("authorization") for seen in tap.seen] == [None] + [password] * (len(tap.seen) - 1)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"fusion": {"rerank": {"with": "x"}}}, "fusion.rerank: unknown setting"),
        ({"fusion": {"depth": 0}}, "fusion.depth"),
        ({"fusion": {"profile": "native"}}, "no settings to try"),
        ({"embedder": "x"}, "unknown field `embedder`"),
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
def test_without_a_rule_the_page_shows_one_and_a_pattern_asks_for_the_index(page, serve, index):
    page.goto(serve(rules=None) + UI)
    expect(page.locator("#no-rule pre")).to_be_visible()
    assert yaml.safe_load(page.inner_text("#no-rule pre")).keys() == {"embedders", "rules"}
    page.goto(serve({"index": f"{index}*"}) + UI)
    expect(page.locator("#index")).to_be_focused()
    type_in(page, "#query", "fox")
    expect(page.locator("#problem")).to_have_text("Name the index to search.")
    type_in(page, "#index", f"{index}-none*")
    page.press("#index", "Enter")
    expect(page.locator("#problem")).to_contain_text("no index that this caller may search matches")
    type_in(page, "#index", index)
    page.press("#index", "Enter")
    expect(page.locator(".hit")).to_have_count(30)


@on_one_engine
def test_the_playground_is_on_by_default_only_on_loopback(serve):
    hosts = {"127.0.0.1": True, "::1": True, "localhost": True, "0.0.0.0": False, "::": False, "proxy.example": False}
    assert {host: is_on(Config(host=host)) for host in hosts} == hosts
    assert is_on(Config(host="0.0.0.0", playground=True))
    off = serve(playground=False)
    for path in (UI, f"{UI}/setup", f"{UI}/page.js"):
        with pytest.raises(Failed, match="playground is off"):
            http(off, "GET", path)
    serve(playground=True)  # a reload cannot go from false to unstated

"""`esfusion init`, and what `doctor` learns from a running proxy."""

import pytest

from benchmarks.proxy import running_proxy
from esfusion.cli import main
from esfusion.config.file import load_config
from tests.applications.applications import PRODUCTS, own_indices
from tests.embedders import CONFIG
from tests.entries import http
from tests.indices import FIVE
from tests.security.doctor import diagnose

SHOP = [
    {"name": name, "about": about, "colour": colour, "sku": sku, "url": f"https://shop.example/{sku}", "by": "Ann Lee"}
    for name, about, colour, sku in PRODUCTS
]


@pytest.fixture
def url(engines):
    return engines("opensearch")


@pytest.fixture
def init(tmp_path, capsys):
    def run(url, documents, definition=None, suffix=""):
        """Returns the exit status, what was printed, and the config if there is one."""
        file = tmp_path / "config.yaml"
        with own_indices(url) as name:
            aliases = {f"{name}-read": {}, f"{name}-write": {}, f"{name}-some": {"filter": {"match_none": {}}}}
            http(url, "PUT", f"/{name}", {"aliases": aliases if suffix else {}, **(definition or {})})
            for document in documents:
                http(url, "POST", f"/{name}/_doc", document)
            http(url, "POST", f"/{name}/_refresh")
            status = main(["init", "--url", url, "--index", name + suffix, "--config", str(file)])
        return status, "".join(capsys.readouterr()), load_config(file) if file.exists() else None

    return run


def test_it_embeds_prose_and_says_why_it_leaves_the_rest(init, engine):
    status, said, config = init(engine.url, SHOP)
    rule = config.rules[0].text
    assert (status, config.upstream, rule.fields, rule.embed_writes) == (0, (engine.url,), ("name", "about"), True)
    assert rule.embedder.model == "Xenova/all-MiniLM-L6-v2"
    for reason in ("sku holds codes", "url holds codes", "colour holds short labels", "by holds short labels"):
        assert reason in said
        assert reason in config.file.read_text()


def test_peoples_names_and_addresses_are_left_out(init, url):
    personal = {
        "author_name": "Ann Marie Lee",
        "contactEmail": "Ann Lee <ann@shop.example>",
        "to": {"email": "Bo de Wit"},
    }
    personal["customer"] = {"name": "Jan van Dam", "address": {"line1": "12 Old Mill Lane"}}
    prose = {"product_name": "Red boots", "email_body": "The parcel has not come", "author_bio": "She lives by the sea"}
    _, said, config = init(url, [personal | prose])
    assert set(config.rules[0].text.fields) == set(prose)
    for name in ("author_name", "contactEmail", "to.email", "customer.name", "customer.address.line1"):
        assert f"Left out: {name} " in said
    assert "author_name seems by its name to hold people's names or addresses" in said


def test_text_is_embedded_once_and_markup_is_no_code(init, url):
    page = '<div class="a b-1" id="x9"><img src="/1.png"> <p style="margin: 0 2px">{name}. {about}</p></div>'
    rule = init(url, [{"name": each["name"], "page": page.format(**each)} for each in SHOP])[2].rules[0].text
    assert (rule.fields, rule.embedded) == (("name", "page"), ("page",))


@pytest.mark.parametrize(
    "text",
    ["Der Kocher ist schnell und leise", "Чайник быстро кипятит воду", "这个水壶烧水很快", "केतली पानी जल्दी उबालती है"],
)
def test_other_languages_get_a_model_that_knows_them(init, url, text):
    _, said, config = init(url, [{"about": text}])
    assert "does not suit the default model" in said
    assert "multilingual" in config.rules[0].text.embedder.model


def test_the_rule_covers_the_other_aliases_of_the_same_documents(init, url):
    patterns = init(url, SHOP[:2], suffix="-read")[2].rules[0].patterns
    assert [each.partition("-")[2] for each in patterns] == ["read", "write"]


def test_a_keyword_with_a_text_sub_field_is_searched_by_that(init, url):
    title = {"type": "keyword", "fields": {"words": {"type": "text"}}}
    config = init(url, [{"title": "Red boots"}], {"mappings": {"properties": {"title": title}}})[2]
    assert config.rules[0].text.fields == ("title.words",)


def test_a_fields_name_stays_a_name(init, url):
    name = 'a: "${HOME}" #\nrules: []'
    assert init(url, [{name: SHOP[0]["about"]}])[2].rules[0].text.fields == (name,)


@pytest.mark.parametrize(("documents", "cause"), [([], "no document has"), ([{"sku": "AB-1001"}], "sku holds codes")])
def test_without_prose_it_writes_nothing(init, url, documents, cause):
    status, said, config = init(url, documents)
    assert (status, config) == (2, None)
    assert cause in said


def test_it_replaces_no_file(init, url, tmp_path):
    (tmp_path / "config.yaml").write_text("access_log: true")
    status, said, config = init(url, SHOP[:2])
    assert (status, config.access_log) == (2, True)
    assert "exists already" in said


@pytest.mark.usually_on("opensearch")
def test_doctor_tells_what_share_a_running_proxy_has_fused(engine, make_index, tmp_path, capsys):
    index = make_index(engine, [each | {"notes": "a fox"} for each in FIVE])
    rule = {"index": index, "text_fields": ["text"], "vector_field": "vec", "embedder": "origin"}
    config = {"upstream": engine.url, "embedders": CONFIG["embedders"], "rules": [rule]}
    with running_proxy(folder=tmp_path, config=config) as proxy:

        def after(*queries):
            for query in queries:
                http(proxy.url, "POST", f"/{index}/_search", {"query": query})
            return diagnose(tmp_path, capsys, config, "--proxy", proxy.url)

        found = after({"match": {"notes": "fox"}}, {"match_phrase": {"text": "a fox"}})
        assert found.says("ok", f"index {index}", "fused 0% of its searches (0 of 2)")
        assert found.says("fail", f"index {index}", 'text_fields: ["text", "notes"]')
        assert found.says("ok", f"index {index}", "1 search, forwarded; reason=no_text")
        found = after({"match": {"text": "fox"}}, {"match": {"text": {"query": "red fox", "operator": "and"}}})
        assert found.says("ok", f"index {index}", "fused 50% of its searches (2 of 4)")
        assert found.says("warn", f"index {index}", "1 search on notes, forwarded; reason=no_text")
        assert found.says("ok", f"index {index}", "`loosen: true`")
    assert diagnose(tmp_path, capsys, config, "--proxy", proxy.url).says("warn", "proxy", "cannot ask")

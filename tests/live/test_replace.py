"""`load --replace` is all or nothing, and the new index is all that the old one was."""

import itertools
import uuid

import pytest

from esfusion.cli import main
from esfusion.clients.cluster import Cluster
from esfusion.corpus.load import load
from esfusion.errors import EsfusionError

RED = {"filter": {"bool": {"must_not": {"term": {"team.keyword": "blue"}}}}, "is_write_index": True}
OLD, NEW = ["old"], ["new-blue", "new-red"]


class Meddled(Cluster):
    """Calls `meddle(number, send)` in place of each request, so that a test can act before or after it."""

    def __init__(self, url, meddle):
        super().__init__(url)
        self.meddle, self.sent = meddle, 0

    def send(self, request):
        self.sent += 1
        return self.meddle(self.sent, lambda: Cluster.send(self, request))


class Site:
    """An index that its user made, with a filtered alias."""

    def __init__(self, url, data):
        self.url, self.data, self.cluster = url, data, Cluster(url)
        self.index = f"replace-{uuid.uuid4().hex[:8]}"
        self.alias = f"{self.index}-red"
        self.call = self.cluster.call

    def make(self, **definition):
        self.clear()
        self.call("PUT", f"/{self.index}", {"aliases": {self.alias: RED}} | definition)
        self.call("PUT", f"/{self.index}/_doc/old", {"text": "old", "team": "red"})
        self._wait_for_mapping()

    def _wait_for_mapping(self):
        """A write can be answered a moment before the field that it added shows in the mapping."""
        self.call("GET", f"/_cluster/health/{self.index}", params={"wait_for_events": "languid"})

    def clear(self):
        for name in self.indices():
            self.call("DELETE", f"/{name}")

    def indices(self):
        return self.call("GET", f"/{self.index}*", params={"flat_settings": "true"})

    def replace(self, cluster=None, **options):
        return load(cluster or self.cluster, self.index, self.data, replace=True, **options)

    def ids(self, name=None):
        self.call("POST", f"/{self.index}/_refresh")
        return sorted(hit["_id"] for hit in self.cluster.search(name or self.index, {})["hits"]["hits"])

    def write(self):
        reply = self.cluster.answer("PUT", f"/{self.index}/_doc/written", {"text": "late", "team": "red"})
        self._wait_for_mapping()
        return reply.ok

    def require_whole(self):
        assert (self.ids(), self.ids(self.alias)) in ((OLD, OLD), (NEW, ["new-red"]))


@pytest.fixture
def site_at(tmp_path):
    (data := tmp_path / "docs.csv").write_text("id,text,team,price\nnew-red,tea,red,1\nnew-blue,tea,blue,2.5\n")
    sites = []
    yield lambda url: sites.append(Site(url, data)) or sites[-1]
    for site in sites:
        site.clear()


@pytest.fixture
def site(site_at, engine):
    return site_at(engine.url)


@pytest.fixture
def one_site(site_at, engines):
    return site_at(engines("opensearch"))


def test_aliases_settings_and_mappings_outlast_two_replacements(site):
    analysis = {"analyzer": {"own": {"tokenizer": "standard"}}}
    settings = {"number_of_shards": 2, "number_of_replicas": 0, "refresh_interval": -1, "analysis": analysis}
    fields = {"text": {"type": "text", "analyzer": "own"}, "price": {"type": "integer"}, "day": {"type": "date"}}
    site.make(settings=settings, mappings={"properties": fields, "_meta": {"owner": "ann"}})
    for _ in range(2):
        assert site.replace().analyzer == "own"
        [found] = site.indices().values()
        assert found["aliases"][site.alias] == RED
        assert [found["settings"][f"index.{name}"] for name in list(settings)[:3]] == ["2", "0", "-1"]
        assert (fields | {"price": {"type": "double"}}).items() <= found["mappings"]["properties"].items()
        assert found["mappings"]["_meta"]["owner"] == "ann"
        assert (site.ids(), site.ids(site.alias)) == (NEW, ["new-red"])
        assert site.write()


def test_what_a_load_derived_follows_the_new_data(site):
    first = site.data.with_name("first.csv")
    first.write_text('id,body,team,price,vector\nold,tea,1,free,"[1, 2]"\n')
    load(site.cluster, site.index, first)
    site.data.write_text('id,text,team,price,vector\nnew,tea,red,2.5,"[1, 2, 3]"\n')
    site.replace()
    [found] = site.indices().values()
    fields = found["mappings"]["properties"]
    assert ("body" in fields, fields["team"]["type"], fields["price"]["type"]) == (False, "keyword", "double")
    assert site.ids() == ["new"]


def test_a_default_search_pipeline_goes_on_filtering(one_site):
    site, name = one_site, one_site.index
    only_red = {"filter_query": {"query": {"match": {"team": "red"}}}}
    site.call("PUT", f"/_search/pipeline/{name}", {"request_processors": [only_red]})
    try:
        site.make(settings={"index.search.default_pipeline": name})
        site.replace()
        assert site.ids() == ["new-red"]
    finally:
        site.call("DELETE", f"/_search/pipeline/{name}")


def test_loaded_documents_pass_the_default_ingest_pipeline(one_site):
    site, name = one_site, one_site.index
    site.call("PUT", f"/_ingest/pipeline/{name}", {"processors": [{"drop": {"if": "ctx.team == 'blue'"}}]})
    try:
        site.make(settings={"index.default_pipeline": name})
        loaded = site.replace()
        assert (site.ids(), loaded.documents) == (["new-red"], 1)
        assert "dropped 1 of the documents" in loaded.warnings[-1]
    finally:
        site.clear()
        site.call("DELETE", f"/_ingest/pipeline/{name}")


def test_a_routed_alias_that_would_miss_documents_is_refused(one_site):
    one_site.make(aliases={one_site.alias: {"routing": "red"}})
    with pytest.raises(EsfusionError, match="is routed"):
        one_site.replace(shards=2)
    assert one_site.ids() == OLD


def test_a_template_does_not_show_the_unfinished_index(one_site):
    site, seen = one_site, []
    site.make()
    template = {"index_patterns": [f"{site.index}-*"], "template": {"aliases": {site.alias: {}}}}
    site.call("PUT", f"/_index_template/{site.index}", template)
    try:
        site.replace(progress=lambda *_: seen.append(list(site.call("GET", f"/{site.alias}"))))
    finally:
        site.call("DELETE", f"/_index_template/{site.index}")
    assert seen == [[site.index]] * 2


def test_an_alias_added_during_the_load_is_not_lost(one_site):
    site = one_site
    site.make()
    with pytest.raises(EsfusionError, match="changed during the load"):
        site.replace(progress=lambda *_: site.call("PUT", f"/{site.index}/_alias/{site.index}-late"))
    assert site.ids(f"{site.index}-late") == OLD
    assert site.write()


def test_the_users_own_write_block_is_kept(one_site):
    one_site.make()
    one_site.call("PUT", f"/{one_site.index}/_block/write")
    one_site.replace()
    assert (one_site.ids(), one_site.write()) == (NEW, False)


def at_each_step(site, meddle):
    """Replaces a fresh index again and again, with `meddle(step, number, send)` for ever later steps."""
    for step in itertools.count(1):
        site.make()
        cluster = Meddled(site.url, lambda number, send, step=step: meddle(step, number, send))
        try:
            site.replace(cluster)
            error = None
        except (EsfusionError, KeyboardInterrupt) as raised:
            error = raised
        if cluster.sent < step:
            assert step > 8
            return
        yield error


def test_a_write_at_any_step_is_kept_or_refused(one_site):
    site, accepted = one_site, []

    def write(step, number, send):
        if number == step:
            accepted.append(site.write())
        return send()

    for step, error in enumerate(at_each_step(site, write), start=1):
        ids = site.ids()
        assert [id_ for id_ in ids if id_ != "written"] == (OLD if error else NEW)
        # The first two requests note the state of the index. What it holds by then is what the user replaces.
        if step > 2:
            assert ("written" in ids) == accepted[-1]
        assert len(site.indices()) == 1
        assert site.write()


@pytest.mark.parametrize("arrives", [False, True], ids=["before", "after"])
@pytest.mark.thorough
def test_ctrl_c_at_any_step_leaves_one_whole_index(one_site, arrives):
    def interrupt(step, number, send):
        if number != step:
            return send()
        if arrives:
            send()
        raise KeyboardInterrupt

    for error in at_each_step(one_site, interrupt):
        one_site.require_whole()
        assert ("was replaced" in str(getattr(error, "__notes__", ""))) == (one_site.ids() == NEW)
        assert len(one_site.indices()) == 1
        assert one_site.write()


def test_a_kill_at_any_step_leaves_a_whole_index_that_can_be_replaced(one_site):
    def fall_silent(step, number, send):
        if number <= step:
            reply = send()
        if number >= step:
            raise EsfusionError("no answer", status=502)
        return reply

    for _ in at_each_step(one_site, fall_silent):
        one_site.require_whole()
        if not one_site.write():  # it was killed while writes were paused
            one_site.replace()
            assert (one_site.ids(), one_site.write()) == (NEW, True)


def test_the_command_says_what_became_of_the_index(one_site, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    one_site.make()
    monkeypatch.setattr("esfusion.corpus.load._send", interrupt)
    assert main(["load", str(one_site.data), "--url", one_site.url, "--index", one_site.index, "--replace"]) == 130
    assert f"{one_site.index} was not replaced" in capsys.readouterr().err


@pytest.mark.usually_on("opensearch")
def test_dates_sort_by_date_and_stay_as_written_for_a_field_with_its_own_format(engine, tmp_path):
    site = Site(engine.url, tmp_path / "days.csv")
    site.data.write_text("id,text,day\nlate,a,01/25/2027\nearly,b,11/25/2026\n")

    def days():
        hits = site.call("POST", f"/{site.index}/_search", {"sort": "day"})["hits"]["hits"]
        return [hit["_source"]["day"] for hit in hits]

    try:
        load(site.cluster, site.index, site.data)
        assert days() == ["2026-11-25", "2027-01-25"]
        site.make(mappings={"properties": {"day": {"type": "date", "format": "MM/dd/yyyy"}}})
        site.replace()
        assert days() == ["11/25/2026", "01/25/2027"]
    finally:
        site.clear()

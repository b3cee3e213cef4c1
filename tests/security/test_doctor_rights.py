"""`esfusion doctor` on a cluster with security and TLS."""

from urllib.parse import quote

import pytest

from tests.embedders import CONFIG
from tests.security.doctor import diagnose
from tests.security.secured import ONE, OTHER, PASSWORD, THREE

SEARCHED = ("ok", f"profile auto on {ONE}", "a fused search returns 10 hits")


@pytest.fixture
def doctor(secured, tmp_path, capsys, monkeypatch):
    def doctor(url=secured.url, *more, config=None, **variables):
        for name in ("user", "password", "api_key"):
            monkeypatch.setenv(f"ESFUSION_{name.upper()}", variables.get(name, ""))
        config = {"upstream_tls": {"ca": secured.authority.ca}} | (config or {})
        found = diagnose(tmp_path, capsys, config, "--url", url, "--index", ONE, *more)
        assert "pw-of" not in found.text
        assert secured.api_key not in found.text
        return found

    return doctor


def test_credentials_come_from_the_url_or_the_environment(doctor, secured):
    found = doctor(secured.url_for("admin"))
    assert found.says(*SEARCHED)
    assert found.says("ok", "rights", "search, use `_msearch`, monitor")
    assert doctor(user="one", password=PASSWORD.format("one")).says(*SEARCHED)
    assert doctor(api_key=secured.api_key).says(*SEARCHED)
    odd = "pw-of-odd,/@#:?é"
    secured.admin("PUT", "/_security/user/odd", {"password": odd, "roles": ["one"]})
    for written in (odd, quote(odd, safe="")):
        assert doctor(secured.url.replace("://", f"://odd:{written}@")).says(*SEARCHED)
    for variables in ({"user": "one"}, {"api_key": "pw-of\nbroken"}):
        assert doctor(**variables).status == 2


def test_what_the_caller_may_not_check_is_a_warning(doctor, secured):
    rules = [{"index": ONE, "text_fields": "text", "vector_field": "vec", "embedder": "origin"}]
    twin = "{}:0{}".format(*secured.url.rsplit(":", 1))  # the same node under another name
    nodes = f"{secured.url_for('reader')},{twin}"
    found = doctor(nodes, "--index", OTHER, "--index", "test-ot*", "--index", THREE, config=CONFIG | {"rules": rules})
    assert found.status == 0
    assert found.says(*SEARCHED)
    assert found.says("ok", f"profile auto on {THREE}", "returns 10 hits")
    assert found.says("warn", "rights", "may not monitor")
    assert found.says("warn", f"the cluster of {secured.url}", "not checked")
    assert found.says("warn", f"index {ONE}", "may not read how many dimensions")
    assert found.says("warn", f"index {ONE}", "may not read its max_result_window")
    assert found.says("warn", f"index {OTHER}", "not checked")
    assert found.says("warn", "index test-ot*", "that this caller may search")
    assert "reader" not in found.text


def test_missing_wrong_and_unusable_credentials_are_told_apart(doctor, secured):
    none, wrong, idle = doctor(), doctor(user="one", password="pw-of-nobody"), doctor(secured.url_for("monitor"))
    assert none.says("warn", "credentials", "nothing in it was checked", "ESFUSION_API_KEY")
    assert wrong.says("fail", "credentials", "does not accept them")
    assert idle.says("warn", "cluster", "may not search any index")
    # Such a proxy has only its own credentials to send.
    with_users = {"users": {"app": PASSWORD.format("app")}}
    assert doctor(config=with_users, api_key=secured.api_key).says(*SEARCHED)
    own = doctor(config=with_users)
    assert own.says("fail", "credentials", "passes none on")
    for found in (none, wrong, idle, own):
        assert found.subjects("ok") == ["listen", "upstream_tls.ca", f"node {secured.url}"]


def test_tls_problems_are_named(doctor, secured):
    assert doctor(config={"upstream_tls": {}}).says("fail", f"node {secured.url}", "Set `upstream_tls.ca`")
    by_name, plain = secured.url.replace("127.0.0.1", "localhost"), secured.url.replace("https:", "http:")
    assert doctor(by_name).says("fail", f"node {by_name}", "Use a host name that its certificate has")
    assert doctor(plain).says("fail", f"node {plain}", "https://")

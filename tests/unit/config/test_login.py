import base64

import pytest
from elastic_transport.client_utils import parse_cloud_id

from esfusion.cli import main
from esfusion.config.access import cloud_url_in
from esfusion.errors import EsfusionError


def cloud_id(text):
    return "shop:" + base64.b64encode(text.encode()).decode()


@pytest.mark.parametrize("text", ["eu.cloud.example$abc$def", "eu.cloud.example:9243$abc1$def", "cloud.example$abc"])
def test_a_cloud_id_names_the_address_that_the_official_client_reads(text):
    given = cloud_id(text)
    expected = "https://{}:{}".format(*parse_cloud_id(given).es_address)
    for written in (given, given.rstrip("="), f" {given}\n", given.partition(":")[2], f"my:{given}"):
        assert cloud_url_in({"ESFUSION_CLOUD_ID": written}) == expected


@pytest.mark.parametrize("given", ["shop", "shop:é", "https://a.example", cloud_id("a.example"), cloud_id("a/b$c")])
def test_what_is_no_cloud_id_is_named_as_such(given):
    with pytest.raises(EsfusionError, match="ESFUSION_CLOUD_ID is not"):
        cloud_url_in({"ESFUSION_CLOUD_ID": given})


def test_a_cloud_id_that_was_left_in_the_shell_does_not_redirect_a_replacement(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ESFUSION_CLOUD_ID", cloud_id("0.0.1:1$127$kibana"))
    (config := tmp_path / "dev.yaml").write_text("upstream: http://127.0.0.1:2")
    assert main(["load", "data.csv", "--index", "shop", "--replace", "--config", str(config)]) == 2
    assert "names another cluster" in capsys.readouterr().err

"""`esfusion load` under a rule."""

from tests.indices import ids
from tests.vectors.common import one_engine, same_text


@one_engine
def test_what_load_writes_under_a_rule_needs_no_model_again(shop, model, open_entry, tmp_path):
    (file := tmp_path / "docs.csv").write_text(f"id,title,text\n1,Hose,green\n2,Long,{'word ' * 400}\n")
    shop.rule |= {"index": shop.name, "vector_field": "embedding"}
    status, printed = shop.command("load", file)
    assert (status, "1 of the texts were cut short" in printed) == (0, True)
    assert ("embedding" in shop.sources()["1"], shop.entries()) == (True, [])
    model.reset()
    shop.embed()
    assert (model.texts, len(shop.entries())) == ([], 2)

    file.write_text(file.read_text() + "3,Wool,socks\n")
    assert shop.command("load", file, "--replace")[0] == 0
    assert ids(open_entry().find(same_text("Wool socks"))) == ["3"]

    shop.rule |= {"passages": True, "vector_field": "parts"}
    status, printed = shop.command("load", file, "--replace")
    assert (status, "cut short" in printed) == (0, False)
    assert sorted(len(each.vectors()) > 2 for each in shop.entries()) == [False, False, True]

"""The playground in a browser, on a secured cluster."""

import json
import os
import subprocess
import sys

from playwright.sync_api import expect

from tests.playground.using import UI, chromium, copied, exported, grade, new_page, start_grading
from tests.security.secured import PASSWORD, RED_ONLY, THREE


def test_a_visitor_explores_and_judges_with_no_more_than_their_own_rights(secured, proxy, tmp_path):
    found = secured.admin("POST", f"/{RED_ONLY}/_search", {"size": 100})
    red, password = {hit["_id"] for hit in found["hits"]["hits"]}, PASSWORD.format("red")
    with chromium() as browser, new_page(browser, http_credentials={"username": "red", "password": password}) as page:
        page.goto(f"{proxy.url}{UI}#q=fox")
        expect(page.locator("#connecting")).to_be_hidden()
        page.fill("#index", THREE)
        page.press("#index", "Enter")
        expect(page.locator("#problem")).to_contain_text("unauthorized")
        page.fill("#index", RED_ONLY)
        page.press("#index", "Enter")
        expect(page.locator(".column.fused .name").first).to_be_visible()
        shown, code = page.locator(".column.fused .name").all_text_contents(), {}
        for name in ("curl", "python"):
            page.click(f"#formats [value={name}]")
            code[name] = copied(page, page.locator("#snippet li"))
        assert password not in str(code)
        env = os.environ | {"ESFUSION_USER": "red", "ESFUSION_PASSWORD": password}
        answer = json.loads(subprocess.check_output(code["curl"], shell=True, env=env))
        printed = subprocess.check_output([sys.executable, "-S", "-c", code["python"]], env=env, text=True)
        assert [hit["_id"] for hit in answer["hits"]["hits"]] == printed.split()[::2] == shown

        start_grading(page, ["fox", "river"])
        for query in ("fox", "river"):
            grade(page, query, lambda name: int(name in shown))
        expect(page.locator("#counted")).to_contain_text("After 2 queries")
        judgments = exported(page, tmp_path)
    assert {row["doc_id"] for row in judgments} <= red
    assert {row["index"] for row in judgments} == {THREE}

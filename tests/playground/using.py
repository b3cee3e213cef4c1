"""A browser on the playground, and what a visitor does with it."""

import json
import re
import shutil
import textwrap
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.engines import unavailable
from tests.entries import http

UI = "/_esfusion/ui"
MARKUP = '</script><img src=x onerror="document.title=1"><b>fox</b>'
AWKWARD = """=fox it's "a" $(exit 1) `x` ${HOME} \\ é😀,=1+1"""
# "fox" matches the first 20, the shortest best. Its vector is nearest to the last.
DOCS = [
    {
        "_id": f"d {n}",
        "title": f"Title {n}",
        "text": f"{'fox' if n < 20 else 'vixen'}{' filler' * n}",
        "vec": [30 - n, 1],
        "product": f"p{n // 3}",
    }
    for n in range(30)
] + [{"_id": "=<i>1</i>", "title": MARKUP, "text": MARKUP + " fox fox fox", "vec": [0.5, 1], "product": "p9"}]


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        unavailable("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as browser:
        yield browser


@contextmanager
def new_page(browser, **options):
    """Also checks that no script failed, and that the page asked nobody but its proxy."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page, fetched = context.new_page(), []
        problems = page.problems = []
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("console", lambda message: "Security Policy" in message.text and problems.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        yield page
        assert problems == []
        assert [url for url in fetched if not re.match(rf"http://127\.0\.0\.1:\d+{UI}", url)] == []


def names(page, column):
    return page.locator(f".column.{column} .name")


def titles(response):
    return [hit["_source"]["title"] for hit in response["hits"]["hits"]]


def searched(proxy, index, fusion=None, text="fox"):
    body = {"query": {"multi_match": {"query": text, "fields": ["title", "text"]}}}
    return http(proxy, "POST", f"/{index}/_search", body | ({"fusion": fusion} if fusion else {}))


def copied(page, step):
    step.locator(".copy").click()
    expect(step.locator(".copied")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def downloaded(page, button, folder):
    with page.expect_download() as download:
        page.click(button)
    download.value.save_as(file := folder / download.value.suggested_filename)
    return file


def exported(page, folder):
    return [json.loads(line) for line in downloaded(page, "#export", folder).read_text().splitlines()]


def paste(page, box, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.click(box)
    page.keyboard.press("Control+A")
    page.keyboard.press("Control+V")


def type_in(page, box, text):
    page.click(box)
    page.keyboard.press("Control+A")
    page.keyboard.type(text)


def start_grading(page, queries):
    page.click("#views [value=judge]")
    paste(page, "#list", "\n".join(queries))
    page.keyboard.press("Control+Enter")


def grade(page, query, grade_of):
    """Grades a query's hits by their titles, with as few keys as a visitor needs, and returns those keys."""
    expect(page.locator("#judged-query")).to_have_text(query)
    expect(page.locator("#pool li:focus")).to_be_visible()
    grades = "".join(str(grade_of(title)) for title in page.locator("#pool h3").all_text_contents())
    keys = [*grades.rstrip("0"), "Enter"]
    if keys == ["Enter"]:
        page.wait_for_timeout(450)  # a visitor reads the hits first
    for key in keys:
        page.keyboard.press(key)
    return keys


def follow(page, steps, process):
    """Edits a running proxy's config as the steps say, to the letter, and reloads it."""
    for step in page.locator(f"{steps} li:has(pre)").all():
        said, code, text = step.locator("p").inner_text(), copied(page, step), process.config_file.read_text()
        indented = textwrap.indent(code, "  ") + "\n"
        if f"Add this to the end of {process.config_file}" in said:
            text += code + "\n"
        elif f"In {process.config_file}, add this under profiles:" in said:
            text = text.replace("profiles:\n", "profiles:\n" + indented)
        else:
            number, old = re.match(r"In rule (\d+) under rules:.*?, (?:replace (.*) with|add) this", said).groups()
            before, rules = text.split("rules:\n")
            rules = re.split(r"(?m)^(?=- )", rules)
            rule = rules[int(number)]
            rules[int(number)] = rule.replace(old, code) if old else rule.replace("  index:", indented + "  index:")
            text = before + "rules:\n" + "".join(rules)
        process.config_file.write_text(text)
    expect(page.locator(steps)).to_contain_text("send it SIGHUP")
    assert process.takes(process.config_file.read_text()), process.log[-1]

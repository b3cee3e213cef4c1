import re
from pathlib import Path

import pytest

import esfusion

README = (Path(__file__).parents[2] / "README.md").read_text()


@pytest.mark.parametrize("engine", ["elasticsearch"], indirect=True)
def test_the_example_prints_what_the_readme_shows(engine, five, capsys):
    code, output = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", README, re.DOTALL).groups()
    code = code.replace("http://127.0.0.1:9200", engine.url).replace('"docs"', repr(five))
    exec(code, {"Elasticsearch": esfusion.Elasticsearch})
    assert capsys.readouterr().out == output

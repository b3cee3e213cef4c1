"""The playground's current setting, as text to paste into a config file, a shell or a program."""

import json
import pprint
import shlex
from urllib.parse import quote

import yaml

from esfusion.config.file import without_variables
from esfusion.config.settings import IndexRule
from esfusion.engines.dialect import Engine
from esfusion.wire import JSON, Json

_PROFILE = "playground"


def snippets(proxy: str, index: str, rule: IndexRule, query: Json, fusion: Json, engine: Engine) -> Json:
    body = {"query": query, "fusion": fusion}
    url = f"{proxy}/{quote(index, safe=',*')}/_search?pretty"
    module, client = engine.python_module, engine.name
    literal = pprint.pformat(body, width=100, sort_dicts=False).replace("\n", "\n" + " " * len("body = "))
    return {
        "yaml": _yaml(index, rule, fusion),
        "curl": f"curl {shlex.quote(url)} \\\n  -H 'Content-Type: {JSON}' \\\n  -d {shlex.quote(json.dumps(body))}",
        "python": (
            f"from {module} import {client}\n\nclient = {client}({proxy!r})  # the proxy\nbody = {literal}\n"
            f"response = client.search(index={index!r}, body=body)"
        ),
    }


def _yaml(index: str, rule: IndexRule, fusion: Json) -> str:
    assert rule.text
    text, name = rule.text, _PROFILE
    if fusion.get("profile") == name:  # a profile cannot start from itself
        name += "-2"
    known_as = [each for each in text.model_ids if each not in (text.embedder.name, text.embedder.model)]
    settings = {
        "index": index,
        "text_fields": list(text.fields),
        "vector_field": text.vector_field,
        "embedder": text.embedder.name,
        "model_ids": known_as,
        "pipeline": rule.pipeline,
        "profile": name,
    }
    document = {"profiles": {name: fusion}, "rules": [{key: value for key, value in settings.items() if value}]}
    written = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)
    return "# Add to config.yaml. The first rule that covers an index applies.\n" + without_variables(written).rstrip()

"""How to use a setting outside the playground: steps, each with the text to paste into a file, a shell or a program."""

import json
import pprint
import shlex
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple
from urllib.parse import unquote

import yaml

from esfusion.config import Config
from esfusion.config.file import without_variables
from esfusion.proxy.playground.setting import Setting
from esfusion.routing.call import Call
from esfusion.wire import JSON, Json

_LOGIN = "Set ESFUSION_USER and ESFUSION_PASSWORD first."
_EXPERIMENT = "An experiment covers this index. Its arms take the searches until you end it."
_PROGRAM = """\
import json, urllib.request{imports}

body = {body}
headers = {{"Content-Type": "application/json"}}{login}
request = urllib.request.Request({url!r}, json.dumps(body).encode(), headers)
with urllib.request.urlopen(request) as answer:
    response = json.load(answer)
for hit in response["hits"]["hits"]:
    print(hit["_id"], hit["_score"])"""
_PROGRAMS_LOGIN = """
login = f"{os.environ['ESFUSION_USER']}:{os.environ['ESFUSION_PASSWORD']}"
headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()"""


class Step(NamedTuple):
    instruction: str
    code: str = ""


def snippets(proxy: str, setting: Setting, text: str) -> dict[str, list[Step]]:
    """Returns the steps for each format. `proxy` is the URL at which the visitor reaches it."""
    call, body = setting.call, {"query": setting.query(text), "fusion": setting.fusion}
    url, logs_in = f"{proxy}/{call.target}/_search", "authorization" in call.headers
    user = ' --user "$ESFUSION_USER:$ESFUSION_PASSWORD"' if logs_in else ""
    address, data = shlex.quote(f"{url}?pretty"), shlex.quote(json.dumps(body))
    curl = f"curl {address}{user} \\\n  -H 'Content-Type: {JSON}' \\\n  -d {data}"
    literal = pprint.pformat(body, width=100, sort_dicts=False).replace("\n", "\n" + " " * len("body = "))
    imports, login = (", base64, os", _PROGRAMS_LOGIN) if logs_in else ("", "")
    program = _PROGRAM.format(imports=imports, body=literal, login=login, url=url)
    instruction = "This sends the search to the proxy." + (f" {_LOGIN}" if logs_in else "")
    return {
        "yaml": steps_to_serve(setting, "playground"),
        "curl": [Step(instruction, curl)],
        "python": [Step(instruction, program)],
    }


def steps_to_serve(setting: Setting, stem: str) -> list[Step]:
    """Returns the edits after which the proxy serves a setting on its index. A new profile's name starts with `stem`.

    The rule is edited in place. Another rule for the index would be ignored, or would drop what this one says.
    """
    call, wanted = setting.call, setting.profile
    config, rule, index = call.config, call.rule, unquote(call.target)
    assert rule
    known = [rule.profile or "auto", wanted.name, *config.profiles]
    same = (
        name
        for name in known
        if (each := config.profiles.get(name)) and (each.mode, each.stated) == (wanted.mode, wanted.stated)
    )
    new = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    name = next(same, None) or next(name for name in new if name not in config.profiles)
    profiles = {} if name in config.profiles else {name: setting.fusion}

    last = [Step(_EXPERIMENT)] if call.experiment else []
    harm = " With its `floor: none`, every search finds something, even nonsense." * (
        wanted.stated.get("floor") == "none"
    )
    if name == (rule.profile or "auto"):
        return [Step(f"The rule for {index} already serves {name}, so the config needs no change."), *last]
    if not config.file:
        command = shlex.join(["esfusion", "serve", "--config", "config.yaml", *_cluster(config), "--port", "0"])
        start = Step("Start a second proxy with it, which prints its address.", command)
        return [_new_config(call, name, profiles), start, *last]
    steps, file = [], _file(config)
    if profiles and "profiles" in config.stated:
        instruction = f"In {file}, add this under `profiles:`, indented as the other profiles are."
        steps.append(Step(instruction, _yaml(profiles)))
    elif profiles:
        steps.append(Step(f"Add this to the end of {file}.", _yaml({"profiles": profiles})))
    edit = f"replace `profile: {rule.profile}` with this" if rule.profile else "add this beside `index:`"
    wider = "" if rule.patterns == (index,) else " It then applies to every index that the rule covers."
    where = f"In rule {config.rules.index(rule) + 1} under `rules:`{'' if profiles else f' in {file}'}"
    steps.append(Step(f"{where}, {edit}.{wider}{harm}", _yaml({"profile": name})))
    return [*steps, Step("Restart the proxy, or send it SIGHUP."), *last]


def _new_config(call: Call, name: str, profiles: Json) -> Step:
    """Returns a whole config, for the demo's proxy, which has no file to edit."""
    text = call.text_rule
    assert text
    rule = {"index": unquote(call.target), "text_fields": list(text.fields), "vector_field": text.vector_field}
    rule |= {"embedder": text.embedder.name, "profile": name}
    whole = {"embedders": {text.embedder.name: {"model": text.embedder.model}}, "profiles": profiles, "rules": [rule]}
    return Step("Save this as config.yaml.", _yaml(whole))


def commands(call: Call, rankings: Mapping[str, Setting], top: int) -> list[Step]:
    """Returns the commands that read the page's export. The first gives the page's verdict."""
    config = call.config
    options = ["judgments.jsonl", "--index", unquote(call.target), "--cutoff", str(top), *_cluster(config)]
    options += ["--config", _file(config)]
    compare = ["esfusion", "compare", *options, "--fully-graded", "--profiles", ",".join(rankings)]
    for name, each in rankings.items():
        compare += ["--define", f"{name}={json.dumps(each.fusion)}"] if each.fusion != {"profile": name} else []
    login = f" {_LOGIN}" if "authorization" in call.headers else ""
    about = f"Run this in the folder of the export, for the verdict of Judge and a report on each query.{login}"
    return [
        *([] if config.file else [_new_config(call, "auto", {})]),
        Step(about, shlex.join([*compare, "--html", "report.html"])),
        Step(
            "This writes a config with a tuned profile.",
            shlex.join(["esfusion", "tune", *options, "--out", "tuned.yaml"]),
        ),
    ]


# A visitor from another machine has no use for this one's paths and addresses, and is not told them.


def _file(config: Config) -> str:
    return str(config.file) if config.file and config.on_loopback else "config.yaml"


def _cluster(config: Config) -> list[str]:
    return ["--url", ",".join(config.upstream)] if config.on_loopback else []


def _yaml(settings: Json) -> str:
    written = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    return without_variables(written).rstrip()

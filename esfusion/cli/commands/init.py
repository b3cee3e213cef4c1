"""`esfusion init`."""

import argparse
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from shlex import quote
from statistics import median
from typing import Any

from esfusion.cli.connection import add_connection_arguments, with_address, with_credentials
from esfusion.cli.printing import printable
from esfusion.clients.cluster import Cluster, index_path
from esfusion.config import Config
from esfusion.config.access import read_upstream_tls
from esfusion.config.file import without_variables
from esfusion.corpus.prose import Choice, choose_fields, seems_english
from esfusion.errors import EsfusionError

_ENGLISH, _MULTILINGUAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_LONG = 2000  # characters, of which those models read half or less


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_connection_arguments(parser, about_config="the file to write (default: config.yaml)")
    parser.add_argument("--index", required=True, metavar="NAME", help="the index, alias or pattern that is searched")
    parser.add_argument("--ca", type=Path, metavar="FILE", help="the CA that signed the cluster's certificate")
    parser.epilog = "It changes nothing in the cluster, and writes no credentials."


def run(args: argparse.Namespace) -> int:
    file, tls = Path(args.config or "config.yaml"), {"ca": os.path.abspath(args.ca)} if args.ca else {}
    if os.path.lexists(file):
        raise EsfusionError(f"{file} exists already. Give --config another path, or remove that file")
    config = replace(Config(), upstream_tls=read_upstream_tls(tls, Path()))
    cluster = Cluster(config=with_credentials(with_address(config, args)))
    mappings = cluster.call("GET", index_path(args.index, "_mapping"))
    if not mappings:
        raise EsfusionError(f"no index matches {args.index}")
    choices = choose_fields(cluster, args.index, [each["mappings"] for each in mappings.values()])
    if not any(each.texts for each in choices.values()):
        found = "; ".join(f"{name} {each.why}" for name, each in choices.items()) or "no document has a text field"
        raise EsfusionError(printable(f"{args.index} has no prose to embed: {found}. Index some, or write a config"))

    names = _names(cluster, args.index, set(mappings))
    reasons, settings = list(map(printable, _reasons(choices, names))), _settings(cluster, tls, names, choices)
    try:
        file.write_text("".join(f"# {line}\n" for line in reasons) + "\n".join([*settings, ""]), encoding="utf-8")
    except OSError as error:
        raise EsfusionError(f"cannot write {file}: {error.strerror}") from error
    steps = [f"  esfusion {command} --config {quote(str(file))}" for command in ("embed", "serve")]
    ending = f"Wrote {file}. Now run these, and point your application at http://127.0.0.1:9201:"
    print(*reasons, ending, *steps, sep="\n")
    return 0


def _names(cluster: Cluster, index: str, behind: set[str]) -> list[str]:
    """Adds the other aliases of just these indices, since an application may read by one and write by another."""
    reply, aliases = cluster.answer("GET", "/_alias"), dict[str, set[str]]()
    for name, each in reply.body.items() if reply.ok else ():
        for alias, definition in each["aliases"].items():
            aliases.setdefault(alias, set()).add("" if "filter" in definition else name)
    return list(dict.fromkeys([*index.split(","), *(alias for alias in sorted(aliases) if aliases[alias] == behind)]))


def _not_english(choices: Mapping[str, Choice]) -> list[str]:
    return [name for name, each in choices.items() if not seems_english(each.texts)]


def _reasons(choices: Mapping[str, Choice], names: list[str]) -> Iterator[str]:
    yield from (f"To embed: {name} {each.why}." for name, each in choices.items() if each.texts)
    yield from (f"Left out: {name} {each.why}." for name, each in choices.items() if not each.texts)
    yield from [f"The rule covers {', '.join(names)}."] if len(names) > 1 else ()
    if others := ", ".join(_not_english(choices)):
        yield f"The model is multilingual. {others} does not seem English, so it does not suit the default model."
    else:
        yield f"The model is for English, which the text seems to be. For other languages, use {_MULTILINGUAL}."
    if long := [name for name, each in choices.items() if each.texts and median(map(len, each.texts)) > _LONG]:
        yield f"The model reads only the start of {', '.join(long)}. With `passages: true`, it reads all."


def _settings(cluster: Cluster, tls: Any, names: list[str], choices: Mapping[str, Choice]) -> Iterator[str]:
    def value(given: Any) -> str:
        return without_variables(json.dumps(given, ensure_ascii=False))  # JSON is YAML

    searched = [each.searched_as for each in choices.values() if each.searched_as]
    embedded = [each.searched_as for each in choices.values() if each.texts]
    nodes = cluster.config.upstream
    yield f"upstream: {value(nodes if len(nodes) > 1 else nodes[0])}"
    yield from [f"upstream_tls: {value(tls)}"] if tls else ()
    yield f"embedders:\n  local: {{model: {_MULTILINGUAL if _not_english(choices) else _ENGLISH}}}"
    yield f"rules:\n  - index: {value(names if len(names) > 1 else names[0])}\n    embedder: local"
    yield f"    text_fields: {value(searched)}  # a search of these, their sub-fields or their copies becomes hybrid"
    yield from [f"    embed_fields: {value(embedded)}"] if embedded != searched else ()
    yield "    embed_writes: true  # what is written through the proxy gets its vector"
    yield "# A search that requires every word may be a look-up, and gains no hits. For such a search box, uncomment:"
    yield "#    profile: search_box\n#profiles: {search_box: {profile: auto, loosen: true}}"

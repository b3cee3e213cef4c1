"""The checks that need no cluster: how the proxy listens, and its rules, files and models."""

import os
import ssl
from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from esfusion.config import Config
from esfusion.config.models import EmbedderSpec, ModelSpec, RerankerSpec
from esfusion.config.settings import IndexRule
from esfusion.doctor.findings import Notes
from esfusion.drive import models
from esfusion.errors import EsfusionError, SettingError
from esfusion.models.pool import timed_out
from esfusion.wildcards import covered
from esfusion.wire import Embed, Rerank, loads

QUERY = "test"
_SOON = timedelta(days=14)
_MERGE = "Only the first rule for an index applies, so give that one `embedder` and `text_fields`"


def check_settings(config: Config, notes: Notes) -> None:
    listen = notes.on("listen")
    if config.on_loopback or config.tls:
        listen.ok(f"{config.host}:{config.port}, {'with TLS' if config.tls else 'for this machine only'}")
    else:
        problem = f"{config.host} is beyond loopback and has no TLS, so passwords and searches travel in the clear"
        listen.warn(problem, "Set `tls`, unless something in front of the proxy encrypts")
    if not config.upstream_tls.verify:
        problem = "`verify: false` hands callers' credentials to any impostor"
        notes.on("upstream_tls").warn(problem, "Remove it, and set `upstream_tls.ca`")
    try:
        replace(config, authorization=None).check_lending()  # here the login may be a caller's
    except SettingError as error:
        notes.on(str(error.path[0])).fail(error.problem, "")
    if config.forward_only:
        notes.on("forward_only").warn("nothing is fused", "Remove it when the emergency is over")
    for name, experiment in config.experiments.items():
        _check_log(experiment.log, notes.on(f"experiment {name}"))


def _check_log(log: Path, notes: Notes) -> None:
    nearest = next(path for path in (log, *log.parents) if os.path.exists(path))  # the log makes its own folders
    if os.access(nearest, os.W_OK) and nearest.is_dir() != (nearest == log):
        notes.ok(f"this user can write {log}")
    else:
        notes.fail(f"this user cannot write {log}, because of {nearest}", "Change that, or the experiment's `log`")


def check_tls_files(config: Config, notes: Notes) -> bool:
    """Returns whether those for the cluster load."""
    usable = True
    for section, settings, ca in (("tls", config.tls, "client_ca"), ("upstream_tls", config.upstream_tls, "ca")):
        try:
            if settings:
                settings.context()
        except SettingError as error:
            notes.on(".".join(map(str, error.path))).fail(error.problem, "")
            usable = section == "tls"
            continue
        for key in ("cert", ca):
            if file := getattr(settings, key, None):
                _check_dates(file, key == ca, notes.on(f"{section}.{key}"))
    return usable


def _check_dates(file: Path, is_bundle: bool, notes: Notes) -> None:
    """Checks when certificates expire. A bundle may keep an old CA beside its successor, so its last one counts."""
    bundle = ssl.create_default_context(cafile=file).get_ca_certs() if is_bundle else []
    # The standard library has no public way to read a certificate that is not a CA's.
    found = bundle or [ssl._ssl._test_decode_cert(str(file))]  # type: ignore[attr-defined]
    end, start = max(
        [datetime.fromtimestamp(ssl.cert_time_to_seconds(str(each[key])), UTC) for key in ("notAfter", "notBefore")]
        for each in found
    )
    now, renew = datetime.now(UTC), "Renew it, and send the proxy SIGHUP"
    if start > now:
        notes.fail(f"{file} is not valid until {start:%Y-%m-%d %H:%M} UTC", "Check this machine's clock")
    elif end < now:
        notes.fail(f"{file} expired on {end:%Y-%m-%d}", renew)
    elif end < now + _SOON:
        notes.warn(f"{file} expires on {end:%Y-%m-%d}", renew)
    else:
        notes.ok(f"loads, and is valid until {end:%Y-%m-%d}")


def _try_out(spec: EmbedderSpec | RerankerSpec) -> list[float]:
    models().preload([spec])  # which may take longer than the model's timeout
    try:
        if isinstance(spec, RerankerSpec):
            return models().submit(Rerank(spec, QUERY, [QUERY])).result(spec.timeout)
        return list(loads(models().submit(Embed(spec, [QUERY], "query")).result(spec.timeout)[0]))
    except TimeoutError:
        raise timed_out(spec) from None


def check_models(config: Config, notes: Notes) -> dict[ModelSpec, list[float]]:
    """Runs each model once. Returns the answers of those that work."""
    answers: dict[ModelSpec, list[float]] = {}
    specs: list[EmbedderSpec | RerankerSpec] = [*config.embedders.values(), *config.rerankers.values()]
    for spec in specs:
        about, fix = notes.on(f"{spec.role} {spec.name}"), f"Check its settings under `{spec.role}s`"
        try:
            answers[spec] = answer = _try_out(spec)
        except EsfusionError as error:
            about.fail(str(error).removeprefix(f"{spec.role} [{spec.name}] "), fix)
        else:
            about.ok(f"makes vectors of {len(answer)} dimensions" if isinstance(spec, EmbedderSpec) else "gives scores")
    return answers


def check_rules(config: Config, notes: Notes) -> None:
    for rule in config.rules:
        for pattern in rule.patterns:
            about, first = notes.on(f"index {pattern}"), config.rule_for([pattern])
            assert first
            if first is rule:
                if rule.adds_a_leg and not (_fuses(config, rule) or _is_rolling_out(config, pattern)):
                    problem = f"hybrid search is off, since the profile {rule.profile} adds no kNN leg to a text search"
                    about.fail(problem, "Choose another profile, or remove `text_fields`")
                check_names(config, [pattern], notes)
            elif (rule.text and not first.text) or (rule.adds_a_leg and not first.adds_a_leg):
                about.fail(f"hybrid search is off, since an earlier rule covers it, the one for {_name(first)}", _MERGE)
            else:
                about.warn("an earlier rule covers it, so its own never applies", "Move that up")


def check_names(config: Config, names: Iterable[str], notes: Notes) -> None:
    """Fails for each name that a rule without an embedder takes out of a later, wider rule's hybrid search."""
    for name in names:
        rules = [rule for rule in config.rules if covered([name], rule.patterns)]
        # A rule for `native` or `compat` is the way to make an exception.
        if not rules or rules[0].text or not _fuses(config, rules[0]):
            continue
        if hidden := next((rule for rule in rules if rule.adds_a_leg and name not in rule.patterns), None):
            problem = f"hybrid search is off, since the rule for {_name(rules[0])} hides the one for {_name(hidden)}"
            notes.on(f"index {name}").fail(problem, f"{_MERGE}. To keep text searches lexical, leave out the last")


def _fuses(config: Config, rule: IndexRule) -> bool:
    return config.profiles[rule.profile or "auto"].mode == "own"


def _name(rule: IndexRule) -> str:
    return ",".join(rule.patterns)


def _is_rolling_out(config: Config, pattern: str) -> bool:
    """Tells whether an experiment tries a fusing profile on the index, while its rule keeps other users without one."""
    arms = [arm for each in config.experiments.values() if each.covers([pattern]) for arm in each.arms]
    return any(config.profiles[arm].mode == "own" for arm in arms)

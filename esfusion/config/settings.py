"""Everything that `config.yaml` can say."""

import hashlib
import importlib
import ipaddress
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from esfusion import checks
from esfusion.config import access, models
from esfusion.config.experiment import Experiment, index_patterns, read_experiment
from esfusion.config.limits import Limits, Timeouts, read_limits, read_timeouts
from esfusion.config.models import EmbedderSpec, JudgeSpec, Passages
from esfusion.config.pipeline import read_pipeline
from esfusion.config.profile import BUILT_IN, Profile, Rerankers, read_profile
from esfusion.config.stored import read_stored
from esfusion.errors import SettingError
from esfusion.wildcards import covered, matches

FORMAT_VERSION = 1
KEYS = (
    *("version", "profiles", "rules", "pipelines", "embedders", "rerankers", "plugins", "experiments"),
    *("forward_only", "limits", "timeouts", "upstream", "upstream_tls", "sigv4", "listen", "tls", "users"),
    *("playground", "access_log", "judges"),
)
_TEXT_KEYS = ("embedder", "vector_field", "text_fields", "model_ids", "embed_writes", "passages", "also")
_OF_VECTOR_INDEX = ("embed_fields", "filter_fields", "vector_index")
_LISTS_OF_FIELDS = ("text_fields", "embed_fields", "filter_fields")
VECTOR_INDICES = "esfusion-vectors-"  # how their names begin
DEFAULT_VECTOR_FIELD = "esfusion_vector"  # which is not one of the application's own


class VectorIndexSettings(NamedTuple):
    name: str = ""  # between the prefix and the model's hash
    shards: int = 1
    replicas: int | None = None  # by default one, if there is a node for it


@dataclass(frozen=True, slots=True)
class TextRule:
    """How an index's searches get their query vectors."""

    embedder: EmbedderSpec
    vector_field: str
    fields: tuple[str, ...]  # a free-text search on these gains a kNN leg
    model_ids: tuple[str, ...]  # what requests call the embedder
    embed_writes: bool = False
    passages: Passages | None = None  # with these, `vector_field` is the vector inside each passage
    others: tuple["TextRule", ...] = ()  # further vectors of the same text, which a profile can choose
    filter_fields: tuple[str, ...] = ()  # that are copied to the vector index
    vector_index: VectorIndexSettings = VectorIndexSettings()  # noqa: RUF009
    embed_fields: tuple[str, ...] = ()

    @property
    def embedded(self) -> tuple[str, ...]:
        """The fields whose text the model reads."""
        return self.embed_fields or self.fields

    @property
    def stored_field(self) -> str:
        """The field of a document that holds its vector, or its passages."""
        return self.vector_field.removesuffix(".vector") if self.passages else self.vector_field

    def with_vectors(self, field: str | None) -> "TextRule":
        """Returns the rule for the vectors that a profile's `vector_field` names, which are its own by default."""
        return next((each for each in self.others if each.stored_field == field), self)

    def has_legs(self, ids: Collection[str]) -> bool:
        """Tells whether legs such as `lexical:text,title` and `knn:vec` are those of a search of all its fields."""
        about = {kind: names for kind, _, names in (leg.partition(":") for leg in ids)}
        if len(ids) != 2 or about.get("knn") != self.vector_field or "lexical" not in about:
            return False
        searched = (about["lexical"] or "*").split(",")
        found = [{field for field in self.fields if matches(pattern, field)} for pattern in searched]
        return all(found) and set().union(*found) == set(self.fields)


@dataclass(frozen=True, slots=True)
class IndexRule:
    patterns: tuple[str, ...]
    profile: str | None = None
    pipeline: str | None = None
    text: TextRule | None = None

    @property
    def adds_a_leg(self) -> bool:
        """Whether it has the `text_fields` that make text searches hybrid."""
        return bool(self.text and self.text.fields)


@dataclass(frozen=True, slots=True)
class Config:
    upstream: tuple[str, ...] = ("http://127.0.0.1:9200",)
    host: str = "127.0.0.1"
    port: int = 9201
    profiles: Mapping[str, Profile] = field(default_factory=lambda: BUILT_IN)
    rules: tuple[IndexRule, ...] = ()
    pipelines: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    rerankers: Rerankers = field(default_factory=dict)
    plugins: tuple[str, ...] = ()
    experiments: Mapping[str, Experiment] = field(default_factory=dict)
    embedders: Mapping[str, EmbedderSpec] = field(default_factory=dict)
    judges: Mapping[str, JudgeSpec] = field(default_factory=dict)
    playground: bool | None = None  # None: only on loopback
    forward_only: bool = False
    limits: Limits = field(default_factory=Limits)
    timeouts: Timeouts = field(default_factory=Timeouts)
    upstream_tls: access.UpstreamTls = field(default_factory=access.UpstreamTls)
    sigv4: access.SigV4 | None = None
    tls: access.Tls | None = None
    users: Mapping[str, str] = field(default_factory=dict, repr=False)
    access_log: bool = False
    # The Authorization header of esfusion's own login, which comes from a URL or the environment and never the file.
    authorization: str | None = field(default=None, repr=False)
    vector_authorization: str | None = field(default=None, repr=False)  # the same, for the vector indices alone
    stated: frozenset[str] = field(default=frozenset(), compare=False)  # the file's keys, and those inside `sigv4`
    file: Path | None = field(default=None, compare=False)  # where it was read from

    def __post_init__(self) -> None:
        checks.whole(self.port, ("port",), 0, 65535)

    def check_lending(self) -> None:
        """Raises an error if a proxy with this config would give its own rights to callers that it does not know."""
        if self.authorization and not self.users:
            problem = "must hold no credentials, unless the proxy has `users`; it sends each caller's own"
            raise SettingError(("upstream",), problem)
        if self.sigv4 and not self.knows_callers:
            problem = "gives the proxy's own rights to every caller, so it needs `users` or `tls.client_ca`"
            raise SettingError(("sigv4",), problem)

    @property
    def knows_callers(self) -> bool:
        """Whether the proxy itself authenticates its callers."""
        return bool(self.users or (self.tls and self.tls.client_ca))

    @property
    def calls_as_itself(self) -> bool:
        """Whether every caller gets the proxy's own rights, since no caller's credentials reach the cluster."""
        return bool(self.users or self.sigv4)

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def has_own_names(self) -> bool:
        """Whether an error about a search could quote something from the file."""
        return bool(self.profiles != BUILT_IN or self.rules or self.pipelines or self.rerankers or self.plugins)

    def profile(self, choice: Any, otherwise: Profile) -> Profile:
        """Returns the profile that the value of a `fusion` key chooses."""
        named = self.profiles.get(choice) if isinstance(choice, str) else None
        return named or read_profile(choice, self.profiles, otherwise, ("fusion",), self.rerankers)

    def rule_for(self, indices: Sequence[str]) -> IndexRule | None:
        """Returns the first rule that covers every index, alias or pattern that a request names."""
        if any(name.startswith(VECTOR_INDICES) for name in indices):
            return None
        return next((rule for rule in self.rules if covered(indices, rule.patterns)), None)

    def text_rule_for(self, index: str) -> TextRule | None:
        """Returns the embedder and the fields of the rule that covers an index, or several with commas."""
        rule = self.rule_for(index.split(","))
        return rule.text if rule else None

    def inherited_settings(self, index: str) -> dict[str, Any]:
        """Returns the settings of an index's profile that a fitted profile takes over."""
        rule = self.rule_for(index.split(","))
        return self.profiles[rule.profile].not_fitted if rule and rule.profile else {}


def read_config(document: Any, folder: Path = Path()) -> Config:
    """Checks a parsed config file. Relative paths start at `folder`."""
    given = {key: value for key, value in checks.mapping(document, (), KEYS).items() if value is not None}
    if checks.whole(given.get("version", FORMAT_VERSION), ("version",), 1) > FORMAT_VERSION:
        raise SettingError(("version",), f"this esfusion reads version {FORMAT_VERSION}; upgrade it")
    plugins = tuple(checks.listed(given.get("plugins", []), ("plugins",)))
    import_plugins(plugins)

    def specs(key: str, read: Callable[[Any, checks.Path, Path], Any]) -> dict[str, Any]:
        described = checks.mapping(given.get(key, {}), (key,))
        return {name: read(each, (key, name), folder) for name, each in described.items()}

    rerankers, embedders = specs("rerankers", models.read_reranker), specs("embedders", models.read_embedder)
    profiles = _profiles(checks.mapping(given.get("profiles", {}), ("profiles",)), rerankers, folder)
    pipelines = checks.mapping(given.get("pipelines", {}), ("pipelines",))
    for name, definition in pipelines.items():
        read_pipeline(definition, path=("pipelines", checks.text(name, ("pipelines", name))))
    rules = checks.listed(given.get("rules", []), ("rules",))
    described = checks.mapping(given.get("experiments", {}), ("experiments",))
    experiments = [read_experiment(name, each, profiles, ("experiments", name)) for name, each in described.items()]
    readers: dict[str, Callable[[Any], Any]] = {
        "upstream": access.read_upstream,
        "upstream_tls": lambda value: access.read_upstream_tls(value, folder),
        "sigv4": access.read_sigv4,
        "tls": lambda value: access.read_tls(value, folder),
        "users": access.read_users,
        "limits": read_limits,
        "timeouts": read_timeouts,
        **{key: partial(checks.flag, path=(key,)) for key in ("playground", "forward_only", "access_log")},
    }
    # An empty `users:` or `tls:` must not read as the wish to have none.
    stated = given | {key: document[key] for key in ("users", "tls") if key in document}
    config = Config(
        **{key: read(stated[key]) for key, read in readers.items() if key in stated},
        stated=frozenset([*given, *(f"sigv4.{key}" for key in given.get("sigv4", ()))]),
        profiles=profiles,
        pipelines=pipelines,
        rerankers=rerankers,
        embedders=embedders,
        judges=specs("judges", models.read_judge),
        plugins=plugins,
        experiments={each.name: replace(each, log=(folder / each.log).absolute()) for each in experiments},
        rules=tuple(_rule(rule, profiles, pipelines, embedders, ("rules", place)) for place, rule in enumerate(rules)),
    )
    if "listen" in given:
        host, _, port = str(given["listen"]).rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            problem = f"must be HOST:PORT, such as 127.0.0.1:9201, not {checks.shown(given['listen'])}"
            raise SettingError(("listen",), problem)
        config = replace(config, host=host.strip("[]"), port=int(port))
    return config


def import_plugins(names: Sequence[Any]) -> None:
    """Imports the modules that register the user's own methods and normalizers."""
    for place, name in enumerate(names):
        try:
            importlib.import_module(checks.text(name, ("plugins", place)))
        except (ImportError, SyntaxError, TypeError) as error:
            raise SettingError(("plugins", place), f"cannot import it: {error}; is it on PYTHONPATH?") from error


def _profiles(given: Mapping[str, Any], rerankers: Rerankers, folder: Path) -> dict[str, Profile]:
    # A config from before `lexical` was built in may have its own.
    built_in = {name: each for name, each in BUILT_IN.items() if not (name == "lexical" and name in given)}
    profiles = dict(built_in)

    def add(name: str, trail: tuple[str, ...]) -> None:
        path, choice = ("profiles", name), given[name]
        base = choice.get("profile") if isinstance(choice, Mapping) else choice
        if base in (*trail, name):
            raise SettingError(path, f"starts from itself: {' -> '.join((*trail, name, str(base)))}")
        if isinstance(base, str) and base in given and base not in profiles:
            add(base, (*trail, name))
        if isinstance(choice, Mapping) and choice.get("fitted") is not None:
            where = (*path, "fitted")
            choice = {**choice, "fitted": read_stored(folder / checks.text(choice["fitted"], where), where)}
        profiles[name] = replace(read_profile(choice, profiles, BUILT_IN["auto"], path, rerankers), name=name)

    for name in given:
        if checks.text(name, ("profiles", name)) in built_in:
            raise SettingError(("profiles", name), f"is built in; pick another name, with `profile: {name}` in it")
        add(name, ())
    return profiles


def _rule(
    given: Any,
    profiles: Mapping[str, Any],
    pipelines: Mapping[str, Any],
    embedders: Mapping[str, EmbedderSpec],
    path: checks.Path,
) -> IndexRule:
    rule = checks.mapping(given, path, ("index", "profile", "pipeline", *_TEXT_KEYS, *_OF_VECTOR_INDEX))
    if "index" not in rule or len(rule) == 1:
        raise SettingError(path, "needs an `index` pattern, and a `profile`, a `pipeline` or an `embedder`")
    patterns = index_patterns(rule["index"], (*path, "index"))
    vector_index = _vector_index(rule.get("vector_index", {}), patterns, (*path, "vector_index"))
    read = IndexRule(
        patterns,
        checks.one_of(rule["profile"], (*path, "profile"), profiles) if "profile" in rule else None,
        checks.one_of(rule["pipeline"], (*path, "pipeline"), pipelines) if "pipeline" in rule else None,
        _text_rule(rule, embedders, vector_index, path) if rule.keys() & {*_TEXT_KEYS, *_OF_VECTOR_INDEX} else None,
    )
    if read.text and read.profile and (field := profiles[read.profile].vector_field):
        kept = [each.stored_field for each in (read.text, *read.text.others)]
        if field not in kept:
            problem = f"searches the vector_field {field}, and this rule has only {', '.join(kept)}"
            raise SettingError((*path, "profile"), problem)
    return read


def _vector_index(given: Any, patterns: Sequence[str], path: checks.Path) -> VectorIndexSettings:
    stated = checks.mapping(given, path, ("name", "shards", "replicas"))
    readable, whole = re.sub("[^a-z0-9]+", "-", min(patterns).lower())[:40].strip("-"), ",".join(sorted(patterns))
    name = stated.get("name", f"{readable or 'all'}-{hashlib.sha256(whole.encode(errors='replace')).hexdigest()[:6]}")
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,99}", checks.text(name, (*path, "name"))):
        raise SettingError((*path, "name"), "must be up to 100 lower-case letters, digits, - and _")
    replicas = checks.whole(stated["replicas"], (*path, "replicas"), 0) if "replicas" in stated else None
    shards = checks.whole(stated.get("shards", 1), (*path, "shards"), 1, 1024)
    return VectorIndexSettings(name.removeprefix(VECTOR_INDICES), shards, replicas)


def _text_rule(
    rule: Mapping[str, Any], embedders: Mapping[str, EmbedderSpec], vector_index: VectorIndexSettings, path: checks.Path
) -> TextRule:
    def names(key: str) -> list[str]:
        given = rule.get(key, [])
        listed = [given] if isinstance(given, str) else checks.listed(given, (*path, key))
        return [checks.text(each, (*path, key)) for each in listed]

    if "embedder" not in rule or not ("vector_field" in rule or rule.get("text_fields")):
        raise SettingError(path, "needs an `embedder`, and `text_fields` or a `vector_field`, to make query vectors")
    if not embedders:
        raise SettingError((*path, "embedder"), "must be a name under `embedders`, and the config has none")
    embedder = embedders[checks.one_of(rule["embedder"], (*path, "embedder"), embedders)]
    vector_field = checks.text(rule.get("vector_field", DEFAULT_VECTOR_FIELD), (*path, "vector_field"))
    for key in _LISTS_OF_FIELDS:
        if patterns := [name for name in names(key) if "*" in name or "^" in name]:
            raise SettingError((*path, key), f"must be whole names without boosts, not {patterns[0]!r}")
    model_ids = (embedder.name, embedder.model or embedder.name, *names("model_ids"))
    fields = tuple(names("text_fields"))
    embed_writes = checks.flag(rule.get("embed_writes", False), (*path, "embed_writes"))
    passages = models.read_passages(rule.get("passages", False), (*path, "passages"))
    needing = [key for key in ("embed_writes", "passages", "also", *_OF_VECTOR_INDEX) if rule.get(key)]
    if needing and not fields:
        raise SettingError((*path, needing[0]), "needs the rule's `text_fields`, which say what is searched")
    others = []
    for place, given in enumerate(checks.listed(rule.get("also", []), (*path, "also"))):
        other = checks.mapping(given, where := (*path, "also", place), ("embedder", "vector_field", "passages"))
        shared = {key: names(key) for key in _LISTS_OF_FIELDS}
        others.append(_text_rule({**shared, **other}, embedders, vector_index, where))
    taken = [*fields, vector_field, *(other.stored_field for other in others)]
    if any(taken.count(name) > 1 for name in taken[len(fields) :]):
        raise SettingError(path, "each `vector_field` must differ from the others, and from the `text_fields`")
    searched = f"{vector_field}.vector" if passages else vector_field
    of_vector_index = tuple(names("filter_fields")), vector_index, tuple(names("embed_fields"))
    read = TextRule(embedder, searched, fields, model_ids, embed_writes, passages, (), *of_vector_index)
    return replace(read, others=tuple(_apart_from([read, *others[:at]], other) for at, other in enumerate(others)))


def _apart_from(earlier: Sequence[TextRule], rule: TextRule) -> TextRule:
    """A vector index is named after its model, so a second use of one model needs a name of its own."""
    specs = [(each.embedder, bool(each.passages)) for each in (*earlier, rule)]
    kinds = [(spec.model or spec.url or spec.function, spec.pooling, spec.dimensions, cuts) for spec, cuts in specs]
    if kinds[-1] not in kinds[:-1]:
        return rule
    name = f"{rule.vector_index.name}-{re.sub('[^a-z0-9]', '_', rule.stored_field.lower())}"
    return replace(rule, vector_index=rule.vector_index._replace(name=name))

"""How `compare`, `tune`, `calibrate` and `drift` take their queries, and turn those into searches."""

import argparse
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from esfusion import checks
from esfusion.cli.connection import Named, add_field_arguments, add_index_arguments, connect, named_for_index
from esfusion.cli.printing import progress_bar, say
from esfusion.clients.cluster import Cluster
from esfusion.config.file import load_config
from esfusion.config.settings import TextRule
from esfusion.corpus.fields import IndexFields
from esfusion.engines.titles import loaded_title
from esfusion.errors import EsfusionError
from esfusion.ranking.recording import Documents, Recording
from esfusion.relevance.inputs.dataset import Dataset, for_searched_indices, read_dataset
from esfusion.relevance.inputs.queries import Query, places
from esfusion.relevance.inputs.searches import Searches, embedder_for, fields_for, needs_vectors, read_template
from esfusion.request.parse import syntax_of
from esfusion.request.text import free_texts
from esfusion.tuning.config_text import Origin
from esfusion.wire import target_of

if TYPE_CHECKING:
    from esfusion.models.embedder import Embedder
    from esfusion.relevance.compare.arms import Arms
    from esfusion.tuning.record import Recorder


def add_query_arguments(parser: argparse.ArgumentParser, default_split: str) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", type=Path, nargs="+", help="a BEIR folder or a file of queries; with --clicks, logs")
    add_index_arguments(parser)
    about = "TREC qrels, or a table of query, doc_id, rating and optionally index"
    add("--judgments", metavar="FILE", type=Path, help=about)
    add("--clicks", action="store_true", help="DATA is experiment logs or UBI files, whose clicks are the judgments")
    add("--split", metavar="NAME", help=f"which of a BEIR folder's qrels (default {default_split})")
    add("--template", metavar="FILE", type=Path, help='your search body, with "{{query}}" and any "{{vector}}"')
    add("--embedder", metavar="MODEL", help="for queries without vectors; default: the rule's, or what load recorded")
    add_field_arguments(parser)


def add_judge_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--judge", metavar="NAME", help="have this one of the config's `judges` grade the hits")
    add("--grades", metavar="FILE", type=Path, help="the .csv, .tsv or .jsonl file that keeps the judge's grades")


def read_data(args: argparse.Namespace, preferred_split: str | None = None) -> Dataset:
    judge = getattr(args, "judge", None)
    if bool(judge) != bool(getattr(args, "grades", None)):
        raise EsfusionError(
            "--judge and --grades go together. To use a file of grades as it is, give it as --judgments"
        )
    if args.clicks:
        from esfusion.relevance.inputs.activity import judgments_from

        if args.judgments or args.split or judge:
            raise EsfusionError("--clicks takes its judgments from the logs, and no --judgments, --split or --judge")
        return judgments_from(args.data)
    if len(args.data) > 1:
        raise EsfusionError("DATA is one folder or file. Only with --clicks can it be several logs")
    has_it = preferred_split and not args.judgments and any(args.data[0].glob(f"qrels/{preferred_split}.tsv*"))
    split = args.split or (preferred_split if has_it else None)
    return read_dataset(args.data[0], args.judgments, split, whole=bool(judge))


def graded_by_judge(args: argparse.Namespace, dataset: Dataset, arms: "Arms") -> Dataset:
    """Returns the dataset with the grades of --grades, once --judge has added those of the arms' hits that it lacks."""
    from esfusion.models.judge import Judge
    from esfusion.relevance.grading import GradesFile, Grading

    if not (judges := arms.cluster.config.judges):
        raise EsfusionError("--judge must name one of the `judges` in --config, but there are none")
    judge = Judge(judges[checks.one_of(args.judge, ("--judge",), judges)], say)
    located = partial(for_searched_indices, cluster=arms.cluster, target=args.index)
    grading, views = Grading(judge, GradesFile(args.grades), dataset, located), [arms, arms.unsorted(dataset.queries)]
    with progress_bar("Pooling") as progress:
        for done, query in enumerate(dataset.queries, start=1):
            answers = (view.answer(name, query) for view in views if view for name in arms.names)
            grading.pool(query, (hit for answer in answers for hit in answer.hits))
            progress(done, len(dataset.queries))
    calls = grading.calls()
    hits = sum(len(texts) for _, texts in calls)
    say(f"making {len(calls):,} calls to the judge {args.judge}, for the {hits:,} pooled hits that {args.grades} lacks")
    if calls:
        with progress_bar("Grading", time_left=True) as progress:
            grading.make(calls, progress)
    return grading.graded()


def prepare(
    args: argparse.Namespace, dataset: Dataset, size: int = 10, group_by: str | None = None
) -> tuple[Cluster, Dataset, Searches]:
    """Connects to the cluster, and makes the dataset's queries ready to be searches."""
    template = read_template(args.template) if args.template else None
    cluster = connect(args)
    dataset = for_searched_indices(dataset, cluster, args.index)
    named, rule = named_for_index(args, cluster.config), cluster.config.text_rule_for(args.index)
    title = cluster.run(loaded_title(target_of(args.index)))
    if rule and rule.fields and _leaves_vectors_to(rule, named, template):
        of_rule = IndexFields(tuple(named.text), rule.vector_field, None, None)
        searches = Searches(of_rule, template, size, group_by, rule, title)
        return cluster, replace(dataset, queries=[_if_fused(query, rule) for query in dataset.queries]), searches

    dataset = replace(dataset, queries=[_if_fused(query, None) for query in dataset.queries])
    if template is None and needs_vectors(dataset, None):
        fields = fields_for(cluster, args.index, dataset, template, named.text, named.vector)
    else:  # the user's own requests need not search the rule's fields
        fields = fields_for(cluster, args.index, dataset, template, args.text_field or (), args.vector_field)

    def embedder() -> "Embedder":
        from esfusion.models.embedder import find_embedder

        return find_embedder(named.embedder, cluster.config.embedders) if named.embedder else embedder_for(fields, None)

    if needs_vectors(dataset, template):
        with progress_bar("Embedding") as progress:
            dataset = dataset.embedded(embedder, progress)
    return cluster, dataset, Searches(fields, template, size, group_by, None, title)


def _leaves_vectors_to(rule: TextRule, named: Named, template: Any) -> bool:
    """Tells whether the rule can embed the queries. It cannot if the options ask for other vectors or other text."""
    is_the_rules = (named.vector, named.embedder) == (rule.vector_field, rule.embedder.name)
    return is_the_rules and not set(named.text).isdisjoint(rule.fields) and "vector" not in places(template)


def _if_fused(query: Query, rule: TextRule | None) -> Query:
    """Keeps a query's own body only if it is hybrid or the rule makes it so. Otherwise its text is searched for."""
    is_fused = query.body and (syntax_of(query.body, {}) or (rule and free_texts(query.body.get("query"), rule.fields)))
    return query if is_fused else replace(query, body=None)


def add_fit_arguments(parser: argparse.ArgumentParser, profile: str) -> None:
    add_query_arguments(parser, "train, or else test")
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", type=Path, help=f"the config file that gets the profile `{profile}`")
    add("--seed", type=int, default=0, metavar="N", help="for the folds; the same seed gives the same file")
    parser.set_defaults(fitted_profile=profile)


def default_config_to_out(args: argparse.Namespace) -> None:
    """Takes an existing --out as the --config, if there is none, since its rules are those that will serve the fit."""
    if not args.config:
        with suppress(EsfusionError):  # it is new, or needs variables that only the server has
            if load_config(args.out).text_rule_for(args.index):
                args.config = args.out


class Recorded(NamedTuple):
    recorder: "Recorder"
    dataset: Dataset  # without the queries that no profile changes
    recordings: list[Recording]


def record(
    args: argparse.Namespace, cluster: Cluster, dataset: Dataset, searches: Searches, documents: Documents
) -> Recorded:
    """Retrieves the legs of each query's search."""
    from esfusion.tuning.record import Recorder

    recorder = Recorder(cluster, args.index, searches)
    if searches.rule:
        with progress_bar("Searching") as progress:
            dataset = recorder.without_forwarded(dataset, progress)
    with progress_bar("Retrieving") as progress:
        return Recorded(recorder, dataset, recorder.record(dataset.queries, documents, progress))


def origin_of(args: argparse.Namespace, recorded: Recorded) -> Origin:
    from esfusion.tuning.record import leg_ids

    recorder, dataset, recordings = recorded
    file, is_text = Path(args.config) if args.config else None, recorder.searches.is_text(dataset.queries[0])
    return Origin(recorder.cluster.config, file, args.index, leg_ids(recordings[0]), is_text)

"""What holds a ranking back, in plain words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from statistics import median

from esfusion.relevance.compare.arms import Arms
from esfusion.relevance.inputs.judgments import Judgments, grade_of, index_and_id, judged_names, name_of, readable
from esfusion.relevance.inputs.queries import Query
from esfusion.relevance.serving import Answer

OFTEN = 0.1  # of the queries
_DEEP_SAMPLE = 200  # queries
_ID_BATCH = 1000
_FEWEST_OF_A_KIND = 5
_MOST_KINDS = 1000


class Diagnoses:
    """Keeps counts as the answers go by."""

    def __init__(self, arms: Arms, judgments: Judgments, cutoff: int) -> None:
        self._arms, self._judgments, self._cutoff = arms, judgments, cutoff
        self.lacks_all_judged = False  # known after `findings`
        self._queries = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], str] = {}
        self._kinds: dict[str, Counter[str]] = defaultdict(Counter)

    def see(self, query: Query, answers: Mapping[str, Answer]) -> None:
        self._queries += 1
        grades = self._judgments.get(query.id)
        for name, answer in answers.items():
            top = answer.hits[: self._cutoff]
            first_with: dict[tuple[str, str], str] = {}
            with_text = [hit for hit in top if hit.title or hit.text]
            copies = [(first_with.setdefault((hit.title, hit.text), hit.id), hit.id) for hit in with_text]
            if answer.error:
                self._count("failed", name, answer.error)
            elif not top:
                self._count("empty", name, query.text)
            elif len(top) > 1 and not self._arms.sorted_by and len({hit.score for hit in answer.hits}) == 1:
                self._count("constant", name, query.text)
            if pair := next((pair for pair in copies if pair[0] != pair[1]), None):
                self._count("copies", name, "{!r} and {!r}".format(*pair))
            if grades and any(count > 1 and id_ in grades for id_, count in Counter(hit.id for hit in top).items()):
                self._count("repeats", name, query.text)
            if answer.forwarded:
                self._count("forwarded", name, f"{query.text!r}, since {answer.forwarded}")
            for hit in top:
                wanted = grades is None or grade_of(hit, grades) > 0
                if wanted and hit.group is not None and (hit.group in self._kinds or len(self._kinds) < _MOST_KINDS):
                    self._kinds[hit.group][name] += 1

    def _count(self, what: str, name: str, example: str) -> None:
        self._counts[what, name] += 1
        self._examples.setdefault((what, name), example)

    def findings(self, queries: Sequence[Query]) -> list[str]:
        """Returns the diagnoses. `queries` are in random order, so that the first of them are a sample."""
        beyond = self._beyond_depth(queries[:_DEEP_SAMPLE])
        return [*self._counted(), *self._missing(), *beyond, *self._buried(), *self._about_the_request()]

    def _about_the_request(self) -> Iterator[str]:
        arms = self._arms
        for name, profile in arms.profiles.items():
            if arms.is_text and not arms.is_default and profile.mode in ("native", "compat"):
                yield f"{name} leaves a text search as it is, so it ranks as lexical does."
            if not (arms.is_text or arms.is_default) and profile.mode == "lexical":
                yield f"{name} sends the request as it is, with the legs that it has of its own."
            if arms.is_text and profile.stored and profile.stored.fitted.legs.keys() != arms.leg_ids:
                yield f"{name} was fitted for other fields than these searches have, so auto serves them in its place."
        if arms.sorted_by:
            yield "The request has a sort, so a profile decides which documents are found, but not their order."
        if arms.embedding_ms:
            ms = median(arms.embedding_ms.values())
            yield f"The times leave out embedding, which takes a median of {ms:.1f} ms for a text that is not cached."

    def _counted(self) -> Iterator[str]:
        def share(what: str, name: str) -> str:
            return f"{self._counts[what, name]:,} of {self._queries:,} queries"

        for name in self._arms.names:
            if self._counts["failed", name]:
                example = self._examples["failed", name][:300]
                counting = "score 0 in its means, and " if self._judgments else ""
                fate = f"{counting}are left out where two arms are compared"
                yield f"{name} failed on {share('failed', name)}, which {fate}. The first error: {example}"
        for name in self._arms.legs:
            if self._counts["empty", name] >= OFTEN * self._queries:
                yield (
                    f"{name} finds nothing for {share('empty', name)}, such as {self._examples['empty', name]!r}. "
                    "In a fusion, the other legs decide those. If you expected hits, check its fields, analyzer and "
                    "filters."
                )
            if self._counts["constant", name] >= OFTEN * self._queries:
                yield (
                    f"{name} gives all its hits the same score for {share('constant', name)}, so their order is "
                    "arbitrary, and a fusion of ranks takes it at face value. It may belong in a filter."
                )
        for what, finding in (
            ("copies", "shows documents with the same text for {}, such as {}. `dedup_by` keeps one of each."),
            ("repeats", "finds a judged id in several indices for {}, such as {!r}. Only the first gets the grade."),
            ("forwarded", "is not fused for {}, such as {}. The cluster answers those, as it would behind the proxy."),
        ):
            name = max(self._arms.profiles, key=lambda name: self._counts[what, name])
            if self._counts[what, name]:
                yield f"{name} " + finding.format(share(what, name), self._examples[what, name])

    def _missing(self) -> Iterator[str]:
        judged = list(dict.fromkeys(chain.from_iterable(self._judgments.values())))
        missing = []
        for start in range(0, len(judged), _ID_BATCH):
            batch = judged[start : start + _ID_BATCH]
            ids = [index_and_id(name)[1] for name in batch]
            # Behind an alias, one id can be in several indices.
            body = {"query": {"ids": {"values": ids}}, "size": 5 * len(batch), "_source": False}
            if self._arms.cluster.engine.has_search_pipelines:
                body["search_pipeline"] = {}  # a default pipeline may filter
            reply = self._arms.native.search(body)
            if not reply.ok:
                yield f"Could not check that the judged documents are in the index: {reply.cause['reason']}"
                return
            hits = reply.body["hits"]["hits"]
            held = {name_of(index, hit["_id"]) for hit in hits for index in (None, hit["_index"])}
            missing += [readable(name) for name in batch if name not in held]
        if missing:
            self.lacks_all_judged = len(missing) == len(judged)
            examples = ", ".join(map(repr, missing[:3]))
            which = f"{len(missing):,} of the {len(judged):,} judged documents, such as {examples}"
            yield f"The index lacks {which}. No arm can find them. Judgments must use the index's `_id`."

    def _beyond_depth(self, sample: Sequence[Query]) -> Iterator[str]:
        own = [profile for profile in self._arms.profiles.values() if profile.mode == "own"]
        depths = [(profile if self._arms.is_text else profile.for_own_legs()).depth for profile in own]
        depth = min(depths or [self._arms.window or 100])
        if not self._judgments or self._arms.sorted_by or 2 * depth > 10_000:
            return
        relevant = beyond = 0
        for query in sample:
            grades = self._judgments[query.id]
            wanted = {name for name, grade in grades.items() if grade > 0}
            legs = [judged_names(self._arms.candidates(name, query, 2 * depth), grades) for name in self._arms.legs]
            within = {id_ for leg in legs for id_ in leg[:depth]}
            beyond += len(wanted.intersection(chain(*legs)) - within)
            relevant += len(wanted)
        if beyond and beyond >= 0.02 * relevant:
            yield (
                f"{beyond:,} of the {relevant:,} relevant documents of {len(sample):,} queries lie just beyond the "
                f"depth of {depth}, where fusion never sees them. Try a profile with `depth: {2 * depth}`."
            )

    def _buried(self) -> Iterator[str]:
        field, hits = self._arms.searches.group_by, "relevant hits" if self._judgments else "hits"
        if field and not self._kinds:
            yield f"None of the {hits} has a value for {field!r} in its `_source`, so they could not be grouped."
        for kind, found in sorted(self._kinds.items(), key=lambda item: -item[1].total())[:20]:
            weak, strong = (pick(self._arms.legs, key=found.__getitem__) for pick in (min, max))
            # Unjudged, a fair mix gives each leg half of the page, which buries nothing.
            kept = found[strong] * (0.8 if self._judgments else 0.4)
            burying = [f"{name} keeps {found[name]:,}" for name in self._arms.profiles if found[name] < kept]
            if found[strong] >= _FEWEST_OF_A_KIND and found[weak] <= found[strong] / 3 and burying:
                yield (
                    f"Fusion buries documents whose {field} is {kind!r}: {strong} has {found[strong]:,} such {hits} "
                    f"in its top {self._cutoff}, {weak} has {found[weak]:,}, and {', '.join(burying)}. "
                    "Make them findable by the weaker leg, or give the stronger one more weight."
                )

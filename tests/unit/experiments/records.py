"""Records of made-up experiments."""

from esfusion.config.experiment import read_experiment
from esfusion.experiments.log import ArmRun, ExperimentLog, click_record, event_record, new_search_id, search_record
from esfusion.experiments.report import summarize


def experiment(kind, arms="ab", **settings):
    return read_experiment("trial", {"type": kind, "index": "*", "arms": [*arms], "log": "x", **settings}, arms, ())


def hits(ids):
    return tuple(("docs", id) for id in ids)


def searched(trial, clicks, **fields):
    search = search_record(trial, new_search_id("trial"), **fields)
    return [search, *(click_record(search.search_id, id) for id in clicks)]


def split(arm, key, clicks="", *, start=0, arms="ab", page="xyz", run=None, **settings):
    runs = [ArmRun(arm, 5, len(page), hits(page), **run or {})]
    return searched(experiment("split", arms, **settings), clicks, answered=arm, arms=runs, key=key, start=start)


def users(arm, count, clicking, clicks="x", **settings):
    return [r for n in range(count) for r in split(arm, f"{arm}{n}", clicks if n < clicking else "", **settings)]


def drafted(clicks, key=None, seed=None):
    """A page with p for neither team, x for a and y for b."""
    runs = [ArmRun("a", 5, 2, hits("px")), ArmRun("b", 5, 2, hits("py"))]
    shown = zip(hits("pxy"), (None, 0, 1), strict=True)
    return searched(experiment("interleave"), clicks, answered=None, arms=runs, key=key, seed=seed, shown=shown)


def shadowed(second, ms=1, error=None, query=None):
    runs = [ArmRun("a", ms, 2, hits("xy")), ArmRun("b", 2 * ms, 2, hits(second), error)]
    return searched(experiment("shadow", log_query_text=True), "", answered="a", arms=runs, query=query)


def report_of(*parts, goal=None):
    (report,) = summarize([record for part in parts for record in part], goal)
    return report


def with_event(records, event="purchase", **about):
    return [*records, event_record(records[0].search_id, event, **about)]


def shoppers(arm, count, amounts, clicking=0, event="purchase", **settings):
    """Keys with one search each. The first of them have an event each, with these values."""
    records = []
    for n in range(count):
        own = split(arm, f"{arm}{n}", "x" * (n < clicking), **settings)
        records += with_event(own, event, value=amounts[n]) if n < len(amounts) else own
    return records


def write_log(path, *parts):
    log = ExperimentLog(path, max_waiting=10**6)
    for part in parts:
        for record in part:
            log.write(record)
    log.close()
    return str(path)

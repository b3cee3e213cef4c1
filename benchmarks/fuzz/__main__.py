"""python -m benchmarks.fuzz --cases 100000 --seed 1

Starts engines of its own, since odd input can hurt one. Three cases in five are searches, and the rest config files.
"""

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.common import print_table
from benchmarks.fuzz.configs import fuzz_configs
from benchmarks.fuzz.proxies import fuzz_searches
from benchmarks.fuzz.tally import Tally
from esfusion.local.engine import run_engine

_PATIENCE = 5  # seconds


def run(seed: int, searches: Sequence[int], configs: Sequence[int]) -> Tally:
    tally = Tally()
    with ProcessPoolExecutor(1) as beside, ExitStack() as stack:
        loading = beside.submit(fuzz_configs, seed, configs)
        if searches:
            engines = {name: stack.enter_context(run_engine(name)) for name in ("opensearch", "elasticsearch")}
            fuzz_searches(engines, seed, searches, tally, _PATIENCE)
        tally.counts += loading.result().counts
        tally.failures += loading.result().failures
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--search", type=int, nargs="+", default=[], help="repeat only these searches")
    parser.add_argument("--config", type=int, nargs="+", default=[], help="repeat only these config files")
    given, started = parser.parse_args(), time.monotonic()
    searches, configs = given.search, given.config
    if not (searches or configs):
        searches, configs = range(given.cases * 3 // 5), range(given.cases - given.cases * 3 // 5)
    tally = run(given.seed, searches, configs)

    print_table(["Case", "Outcome", "Count"], [(*key, f"{count:,}") for key, count in sorted(tally.counts.items())])
    theirs = [(fault, len(numbers), numbers[0]) for fault, numbers in sorted(tally.passed_on.items())]
    print_table(["An engine's own fault, passed on", "Count", "One such search"], theirs)
    if searches:
        share = f"{tally.fused:,} of {len(searches):,} searches ({tally.fused / len(searches):.0%})"
        print(f"{share} reached fusion and got a 200. The slowest took {tally.slowest:.1f} s.")
    print(f"{tally.counts.total():,} cases in {time.monotonic() - started:.0f} s. Failures: {len(tally.failures):,}.")
    return int(bool(tally.failures))


if __name__ == "__main__":
    raise SystemExit(main())

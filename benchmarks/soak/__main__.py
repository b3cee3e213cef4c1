"""python -m benchmarks.soak [--engine NAME] [--seconds N]. It exits with 1 if a promise was broken."""

import argparse
import sys

import benchmarks.soak
from benchmarks.common import print_table
from benchmarks.soak.run import soak
from esfusion.local.engine import ENGINES


def main() -> int:
    parser = argparse.ArgumentParser(description=benchmarks.soak.__doc__)
    parser.add_argument("--engine", choices=ENGINES, default="opensearch")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--kill", nargs="+", choices=["data", "master"], default=["data", "master", "data"])
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    result = soak(args.engine, args.seconds, args.kill, args.seed)
    print(*result.events, f"{result.seconds:4.0f} s  the load ends\n", *result.wrong[:5], sep="\n")
    totals = {"writes lost": result.lost, "writes applied twice": result.twice, "wrong responses": len(result.wrong)}
    print_table(["What", "Count"], [*sorted(result.counts.items()), *totals.items(), *result.harm.items()])
    fifths = [(fifth, *(f"{value:.0f}" for value in result.during(fifth))) for fifth in range(1, 6)]
    print_table(["Fifth of the run", "Proxy MB", "Sockets", "PITs"], fifths)
    print(*result.failures or ["Every promise held"], sep="\n")
    return bool(result.failures)


if __name__ == "__main__":
    sys.exit(main())

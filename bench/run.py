"""Measures abreast and its peers in one run, and prints their ratios beside the targets.

Each file in sections/ is a section: its `measure(options)` yields `harness.Table`s.
"""

import argparse
import os
import platform
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from harness import MeasurementFailed, Options

SECTIONS = sorted(path.stem for path in Path(__file__).with_name("sections").glob("*.py"))


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}, "
        f"load {os.getloadavg()[0]:.1f} at the start; torch {version('torch')}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--only", nargs="+", default=[], metavar="MODEL", help="fewer models")
    parser.add_argument("--seconds", type=float, default=3, help="about how long to run a model")
    parser.add_argument("--repeats", type=int, default=2, help="launches of each side")
    parser.add_argument("--strict", action="store_true", help="fail if a target is missed")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(SECTIONS)}")
    if args.repeats < 1 or args.seconds < 0.5:
        parser.error("--repeats must be at least 1, and --seconds at least 0.5")

    print(machine())
    options, missed, failed = Options(args.only, args.seconds, args.repeats), 0, False
    for name in args.sections or SECTIONS:
        try:
            for table in import_module(f"sections.{name}").measure(options):
                print(f"\n{table}", flush=True)
                missed += table.missed()
        except MeasurementFailed as failure:
            print(f"\nerror: section {name}: {failure}", file=sys.stderr)
            failed = True
    print(f"\nTargets missed: {missed}" + ("; some sections did not finish" if failed else ""))
    return int(failed or (args.strict and missed > 0))


if __name__ == "__main__":
    sys.exit(main())

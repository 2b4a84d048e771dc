"""Lists the suites. Given names, it runs those and rewrites their tables in the docs."""

import argparse
import itertools

from benchmarks.common.runner import run
from benchmarks.suites import SUITES, Suite


def chosen(names: list[str]) -> list[Suite]:
    known = {word for each in SUITES for word in (each.name, each.folder, each.group)}
    if unknown := set(names) - known:
        raise SystemExit(f"There is no suite {unknown.pop()!r}. `python -m benchmarks` lists them.")
    return [each for each in SUITES if {each.name, each.folder, each.group} & set(names)]


def listing() -> str:
    lines = []
    for folder, suites in itertools.groupby(SUITES, lambda each: each.folder):
        lines += [folder, *(f"  {each.name:18}{each.group:9}{each.about}" for each in suites)]
    return "\n".join([*lines, "", "Name suites or folders to run them, or `speed` or `quality`."])


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="suites, folders, `speed` or `quality`")
    parser.add_argument("--data", default="data", help="the folder of the public data")
    arguments = parser.parse_args()
    if not arguments.names:
        print(listing())
    for suite in chosen(arguments.names):
        run(suite, arguments.data)


if __name__ == "__main__":
    main()

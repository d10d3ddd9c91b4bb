"""`make bench` prints every table; `make bench BENCH=latency` prints one. Run it on a quiet machine."""

import argparse
from importlib import import_module

from benchmarks.common import cpu_name
from briskbert.base.cores import usable_cores

TABLES = (
    "training",
    "modernbert",
    "deberta",
    "starting_models",
    "recipes",
    "dtypes",
    "fine_tuning",
    "tasks",
    "few_rows",
    "trust",
    "many_rows",
    "embedding",
    "search",
    "processes",
    "sharing",
    "prepare",
    "growth",
    "latency",
    "arm_loops",
    "startup",
    "serving",
    "distillation",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="|".join(TABLES))
    chosen = parser.parse_args().tables or TABLES
    if not set(chosen) <= set(TABLES):
        parser.error(f"choose from {', '.join(TABLES)}")
    print(f"{cpu_name()}, {usable_cores()} cores")
    for name in chosen:
        import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    main()

"""Runs all of torch's OpInfo database and prints the totals: `python -m tests.soundness.sweep`."""

import argparse
import json
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from tests.soundness.op_db import DTYPES, ENTRIES, INTEGER_ENTRIES, check_entry

_COLUMNS = ("entries", "samples", "proofs", "proofs for the example only", "results", "single ops")


def argument_parser(description, dtypes, samples):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("entries", nargs="*", help="check only these entries")
    parser.add_argument("--samples", type=int, default=samples, help="samples for each entry and dtype")
    parser.add_argument("--dtypes", nargs="+", default=dtypes)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="1/1", help="check every Nth entry from the Kth: K/N")
    parser.add_argument("--log", type=Path, help="append results here, and skip the entries it has")
    return parser


def _rows_for(check, name, arguments):
    for dtype in arguments.dtypes:
        outcome = check(name, dtype, arguments.samples, arguments.seed)
        yield {
            "entry": name,
            "dtype": dtype,
            "counts": {**outcome.counts, "entries": int(outcome.counts["samples"] > 0)},
            "violations": outcome.violations,
            "unmodelled": sorted(outcome.unmodelled),
        }


def print_table(rows, columns):
    print(f"{'dtype':10}", *(f"{column:>10}" for column in (*columns, "violations")), sep="  ")
    for dtype in (*dict.fromkeys(row["dtype"] for row in rows), "all"):
        chosen = [row for row in rows if dtype in (row["dtype"], "all")]
        counts = sum((Counter(row["counts"]) for row in chosen), Counter())
        cells = [f"{counts[column]:>{max(len(column), 10)},}" for column in columns]
        print(f"{dtype:10}", *cells, f"{sum(len(row['violations']) for row in chosen):>10}", sep="  ")


def _print_coverage(rows):
    rows = [row for row in rows if row["dtype"] != "complex64"]
    entries = {row["entry"] for row in rows} & ENTRIES.keys()
    checked = {row["entry"] for row in rows if row["counts"]["entries"]} & entries
    modelled = checked - {row["entry"] for row in rows if row["unmodelled"]}
    print(f"Of {len(entries)} float32 entries, {len(modelled)} are free of unmodelled ops.")
    print("Without a usable sample:", ", ".join(sorted(entries - checked)) or "none")
    print("Unmodelled:", ", ".join(sorted({op for row in rows for op in row["unmodelled"]})) or "none")


def sweep(check, entries, arguments):
    """Check this shard's entries, print the violations, and return a row for each entry and dtype."""
    os.environ["FXLINT_DEBUG"] = "1"
    log = arguments.log
    rows = [json.loads(line) for line in log.read_text().splitlines()] if log and log.exists() else []
    shard, shards = map(int, arguments.shard.split("/"))
    done = {row["entry"] for row in rows}
    for name in (arguments.entries or entries)[shard - 1 :: shards]:
        if name not in done:
            new = list(_rows_for(check, name, arguments))
            rows += new
            if log:
                with log.open("a") as file:
                    file.writelines(json.dumps(row) + "\n" for row in new)
    print(*(violation for row in rows for violation in row["violations"]), sep="\n")
    return rows


def main():
    parser = argument_parser(__doc__, DTYPES, samples=3)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    rows = sweep(partial(check_entry, device=arguments.device), [*ENTRIES, *INTEGER_ENTRIES], arguments)
    print_table(rows, _COLUMNS)
    _print_coverage(rows)
    return any(row["violations"] for row in rows)


if __name__ == "__main__":
    sys.exit(main())

"""Time our layers beside their peers, and write a table and a chart for each suite.

GCN_EXT_DATA=data python benchmarks/run.py --device cpu --out results
"""

import argparse
import importlib
import sys
import traceback
import warnings
from pathlib import Path

import torch

from harness import report, timing
from harness.contenders import dgl_runs_on

# Each is a module. Its docstring heads its report, `rows(setting)` yields each row's name and a
# function from the setting to its result, and it names its `BASELINES` and default `SECONDS`.
# If it has `QUICK`, then `--quick` runs those rows alone.
SUITES = ("programs", "layers", "messages", "pieces", "small", "relatives", "forms", "search")
SUITES += ("host", "threshold")


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, default=SUITES[:3], help="default: the first three")
    add("--quick", action="store_true", help="a few rows of each suite, with no compiling")
    add("--device", type=torch.device, default="cpu")
    add("--dtype", choices=["float32", "float64", "bfloat16"], default="float32")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--seconds", type=float, help="least time to race in each row (default: the suite's own)")
    add("--only", nargs="+", default=[""], help="rows whose name holds one of these")
    add("--draw", type=int, metavar="SEED", help="seeds `search`, and gives `layers` random rows")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--out", type=Path, default="results", help="folder for the tables and charts")
    return parser.parse_args()


def run(title, args):
    """Run one suite and write its report. Returns the rows that were chosen, and that failed."""
    suite = importlib.import_module(f"suites.{title}")
    setting = timing.Setting(
        args.device,
        getattr(torch, args.dtype),
        suite.SECONDS if args.seconds is None else args.seconds,
        not (args.no_compile or args.quick),
        dgl_runs_on(args.device),
        args.draw,
    )
    chosen = {name: row for name, row in suite.rows(setting) if any(w in name for w in args.only)}
    if args.quick:
        chosen = {
            name: row for name, row in chosen.items() if name in getattr(suite, "QUICK", chosen)
        }
    results, missing, failed = {}, [], []
    for name, measure in chosen.items():
        torch.manual_seed(0)
        try:
            results[name] = measure(setting)
            line = report.progress(name, results[name], suite.BASELINES[0])
        except timing.NoPeerError:
            missing.append(line := f"{name}: skipped, as no built-in can run it")
        except Exception as error:  # one fault should not cost a long run its other rows
            traceback.print_exc()
            missing.append(line := f"{name}: FAILED with {repr(error)[:200]}")
            failed.append(name)
        print(line, file=sys.stderr, flush=True)
    if chosen:
        stem = args.device.type + ("" if title == "layers" else f"-{title}")
        args.out.mkdir(parents=True, exist_ok=True)
        parts = [f"## {title.capitalize()}\n", suite.__doc__]
        if results:
            parts.append(report.table(results, suite.BASELINES, setting))
            report.chart(results, suite.BASELINES[0], args.out / f"{stem}.png")
        text = "\n".join([*parts, *[f"- {line}\n" for line in missing]])
        (args.out / f"{stem}.md").write_text(text, encoding="utf-8")
        print(text, flush=True)
    return list(chosen), failed


def main():
    args = arguments()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")
    chosen, failed = zip(*[run(title, args) for title in args.suite])
    if not any(chosen):
        raise SystemExit(f"No row of {' or '.join(args.suite)} has any of {args.only} in its name.")
    if any(failed):
        raise SystemExit("Failed: " + "; ".join(name for names in failed for name in names))


if __name__ == "__main__":
    main()

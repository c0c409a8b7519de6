"""Time our layers beside every peer, and write a table and a chart.

GCN_EXT_DATA=data python benchmarks/run.py --device cpu --out results
"""

import argparse
import statistics
import sys
import warnings
from pathlib import Path

import report
import rows
import torch
from contenders import DEFAULT, is_ours

import gcn_ext
from gcn_ext import measure

TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-4, torch.bfloat16: 5e-2}


def measure_row(row, device, dtype, seconds, compiled):
    torch.compiler.reset()
    problem = rows.Problem(row, device, dtype)
    entrants = {n: c for n, c in row.contenders().items() if compiled or not c.compiled}
    expected = problem.step(entrants["gcn_ext.pyg"])().detach().double()
    steps = {}
    for name, contender in entrants.items():
        try:
            step = problem.step(contender)
            out = step().detach()
            for _ in problem.samples:  # warm up, and let a compiled peer meet every size
                step()
        except Exception as error:
            if is_ours(name):
                raise
            print(
                f"  {name} cannot run this row: {str(error).splitlines()[0][:150]}", file=sys.stderr
            )
            continue
        if not (gap := (out - expected).norm() / expected.norm()) < TOLERANCES[dtype]:
            if dtype != torch.bfloat16 or is_ours(name):
                raise AssertionError(f"{name} differs from gcn_ext.pyg by {gap:.1e} in {row.name}")
            print(f"  {name} is off by {gap:.1e}, and is timed all the same", file=sys.stderr)
        steps[name] = step

    times = measure.race({**steps, "floor": problem.floor()}, device, seconds, rounds=7)
    first, peaks = {}, {}
    for name in [name for name in steps if is_ours(name) or name in (DEFAULT, "DGL")]:
        calls = [measure.once(problem.step(entrants[name]), device) for _ in range(3)]
        first[name] = statistics.median(calls)
    for name in [name for name in first if name != "DGL"]:
        gcn_ext.clear_cache()
        step = problem.step(entrants[name])
        peaks[name] = [measure.peak_bytes(step, device) for _ in ("first", "later")]
    return report.Result(row.name, times.pop("floor"), times, first, peaks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float64", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=3, help="least time to race in each row")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="rows whose name holds one of these"
    )
    parser.add_argument("--draw", type=int, metavar="SEED", help="run randomly drawn rows instead")
    parser.add_argument("--no-compile", action="store_true", help="leave out the compiled peer")
    parser.add_argument(
        "--out", type=Path, default="results", help="folder for the table and chart"
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    warnings.simplefilter("ignore")

    results = []
    for row in rows.ROWS if args.draw is None else rows.drawn(args.draw):
        if any(word in row.name for word in args.only):
            dtype = getattr(torch, args.dtype)
            results.append(measure_row(row, args.device, dtype, args.seconds, not args.no_compile))
            print(results[-1], file=sys.stderr, flush=True)
    if not results:
        parser.error(f"no row's name holds any of {args.only}")
    args.out.mkdir(parents=True, exist_ok=True)
    table = report.table(results, report.setting(args.device, args.dtype))
    (args.out / f"{args.device.type}.md").write_text(table, encoding="utf-8")
    report.chart(results, args.out / f"{args.device.type}.png")
    print(table)


if __name__ == "__main__":
    main()

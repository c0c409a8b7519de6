"""Run this machine's device through its tests and a short benchmark, and write one report.

python benchmarks/device_report.py
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDED = "torch", "torch_geometric", "numpy", "scipy", "xxhash", "pytest", "hypothesis"
DATA = "Cora/raw/*", "MUTAG/raw/*", "PROTEINS/raw/*", "tolokers/*.npz", "los_loop/*.csv"
TESTS = "tests/test_device.py"
SUITES = "host", "threshold", "messages", "programs", "layers"
LOG = 20_000  # characters from the end of a log


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--device", help="default: CUDA, else MPS, else the CPU")
    add("--out", type=Path, default="results/device-report.md", help="the report's file")
    add("--minutes", type=float, default=9.5, help="stop, and fail, after so long")
    add("-k", default="", metavar="EXPRESSION", help="pytest's choice of tests")
    add("--only", nargs="+", default=[""], help="benchmark rows whose name holds one of these")
    add("--seconds", type=float, default=0.5, help="least time to race in each row")
    return parser.parse_args()


def describe(device):
    """The device to use, and what a reader needs to know of it and of this machine."""
    import torch  # only once it is known to be installed

    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [kind for kind, found in usable.items() if found] + ["cpu"]
    device = device or usable[0]
    if (kind := device.partition(":")[0]) not in usable:
        raise SystemExit(f"torch {torch.__version__} can use {usable} here, but not {device!r}.")
    facts = {"device": device, "card": "none"}
    if kind == "cuda":
        card = torch.cuda.get_device_properties(device)
        memory = f"{card.total_memory / 2**30:.0f} GiB"
        facts["card"] = f"{card.name}, {memory}, compute capability {card.major}.{card.minor}"
        facts["CUDA"] = torch.version.cuda or f"ROCm {torch.version.hip}"
        facts["driver"] = ask("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    elif kind == "mps":
        facts["card"] = ask("sysctl", "-n", "machdep.cpu.brand_string")
    facts |= {"system": platform.platform(), "Python": platform.python_version()}
    facts["gcn_ext"] = ask(sys.executable, "-c", "import gcn_ext; print(gcn_ext.__version__)")
    facts["commit"] = ask("git", "describe", "--always", "--dirty")
    facts["torch"] = torch.__version__
    return facts | {name: version(name) for name in ("torch_geometric", "dgl", "numpy", "scipy")}


def ask(*command):
    """The first line that a command prints."""
    status, output = run(command, None, 10)
    return output.partition("\n")[0] if status == "passed" else "unknown"


def version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def environment(device):
    """The caller's, less a data folder with gaps, which PyG would fill by downloading."""
    env = os.environ | {"GCN_EXT_DEVICE": device, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    env.pop("GCN_EXT_REQUIRE", None)
    if folder := env.pop("GCN_EXT_DATA", None):
        if all(any(Path(folder).glob(pattern)) for pattern in DATA):
            env["GCN_EXT_DATA"] = str(Path(folder).resolve())
    return env


def run(command, env, seconds):
    """How a command ended, and what it printed. In a process of its own, a crash is reported."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, cwd=ROOT, env=env, timeout=max(seconds, 0), **pipes)
    except subprocess.TimeoutExpired as error:
        status, output = "FAILED (out of time)", error.output or b""
    except OSError as error:
        status, output = "FAILED (could not start)", str(error).encode()
    else:
        status = f"FAILED (status {done.returncode})" if done.returncode else "passed"
        output = done.stdout
    return status, output.decode(errors="replace").strip()


def main():
    args = arguments()
    deadline = time.monotonic() + 60 * args.minutes
    if missing := [name for name in NEEDED if not find_spec(name)]:
        raise SystemExit(f"The report needs more packages: pip install {' '.join(missing)}")
    facts = describe(args.device)
    env = environment(facts["device"])
    facts["data"] = "real" if "GCN_EXT_DATA" in env else "generated"
    args.out.parent.mkdir(parents=True, exist_ok=True)

    print(f"Testing on {facts['device']} (card: {facts['card']})", flush=True)
    command = [sys.executable, "-m", "pytest", TESTS, "--deselect", f"{TESTS}::TestReport"]
    command += ["-k", args.k, "-q", "-rfEs", "--tb=short", "--color=no", "--disable-warnings"]
    tests, test_log = run(command, env, (deadline - time.monotonic()) / 2)

    print(f"Tests: {tests}\nRunning the benchmark", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "benchmarks/run.py", "--quick", "--device", facts["device"]]
        command += ["--suite", *SUITES]
        command += ["--out", folder, "--seconds", str(args.seconds), "--only", *args.only]
        benchmark, log = run(command, env, deadline - time.monotonic())
        tables = [path.read_text("utf-8") for path in sorted(Path(folder).glob("*.md"))]

    parts = [
        "# gcn_ext device report",
        "\n".join(f"- {name}: {value}" for name, value in facts.items()),
        f"# Tests: {tests}",
        f"```text\n{test_log[-LOG:]}\n```",
        f"# Benchmark: {benchmark}",
        *tables,
    ]
    if benchmark != "passed":
        parts.append(f"```text\n{log[-LOG:]}\n```")
    args.out.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"Benchmark: {benchmark}\nThe report is in {args.out}")
    return 0 if tests == benchmark == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())

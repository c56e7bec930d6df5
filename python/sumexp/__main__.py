"""Prints sumexp's version, back ends and devices, or times it on an input of your own."""

import argparse
import sys

import sumexp
from sumexp import _bench, _core


def describe_gpu(index: int) -> str:
    reason = _core.cuda_unusable_reason(index)
    return f"cuda:{index} ({_core.cuda_device_name(index)}{f'; not usable: {reason}' if reason else ''})"


def describe() -> None:
    print(f"sumexp {sumexp.__version__}")
    print(f"cpu:  {sumexp.cpu_instruction_set()}, {sumexp.get_num_threads()} threads")
    gpus = [describe_gpu(index) for index in range(sumexp.cuda_device_count())]
    print("cuda:", ", ".join(gpus) or f"not usable: {_core.cuda_unusable_reason(0)}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sumexp", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    bench = commands.add_parser("bench", help="check a result against float64, and time it beside the installed peers")
    bench.add_argument("input", nargs="?", default="2048x16384", help="a shape or a .npy file (default: %(default)s)")
    bench.add_argument("--op", choices=["softmax", "log_softmax"], default="softmax")
    bench.add_argument("--axis", type=int, default=-1)
    bench.add_argument("--dtype", choices=_bench.DTYPES, help="default: the file's, or float32")
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    options = parser.parse_args()
    describe()
    if options.command is None:
        return 0
    device = options.device or ("cpu" if _core.cuda_unusable_reason(0) else "cuda")
    try:
        x = _bench.read_input(options.input, options.dtype)
        return 0 if _bench.run(options.op, x, options.axis, device) else 1
    except (OSError, EOFError, ValueError, TypeError, MemoryError, RuntimeError) as error:
        bench.error(str(error))


if __name__ == "__main__":
    sys.exit(main())

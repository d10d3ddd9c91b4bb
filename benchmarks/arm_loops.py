"""An estimate, and no measurement: how near each inner loop for Arm comes to a Neoverse core's multiply peak.

llvm-mca runs the compiled loop through LLVM's model of the core. The share is the cycles that the core's units need
for the multiplications alone, over those of the loop. The model has every operand in the nearest cache. This needs
aarch64-linux-gnu-g++, and an llvm-mca of version 19 or later, which LLVM_MCA may name.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from benchmarks.common import ROOT, print_table

CORES = {"neoverse-n1": "Graviton 2", "neoverse-v1": "Graviton 3", "neoverse-v2": "Graviton 4"}
LOOPS = {"fmla": "NeonFloatDot", "sdot": "SignedInt8Dot", "smmla": "Smmla", "bfmmla": "Bfmmla"}
LACKS = {"neoverse-n1": ("smmla", "bfmmla")}
ITERATIONS = 300
MCA = os.environ.get("LLVM_MCA") or shutil.which("llvm-mca-19") or "llvm-mca"


def _inner_loop(listing: str, function: str, instruction: str) -> list[str]:
    """Of the function's loops without a branch inside, the one that multiplies most."""
    body = next(part for part in listing.split("\n\n") if function in part.partition("\n")[0])
    lines = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t([^/\n]*)", body, re.MULTILINE)}
    loops = []
    for end, text in lines.items():
        if (branch := re.match(r"(b\.\w+\s|cbnz\s\w+, )(\w+) <", text)) and (start := int(branch[2], 16)) < end:
            loops.append([lines[at] for at in range(start, end, 4)] + [f"{branch[1]}start"])
    straight = [loop for loop in loops if not any("<" in line for line in loop)]
    return max(straight, key=lambda loop: sum(line.startswith(instruction) for line in loop))


def _share(loop: list[str], products: list[str], core: str) -> float:
    def figure(name: str, lines: list[str]) -> float:
        command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
        report = subprocess.check_output(command, input="\n".join(["start:", *lines]), text=True)
        return float(re.findall(rf"{name}: *([\d.]+)", report)[0])

    return figure("Block RThroughput", products) / (figure("Total Cycles", loop) / ITERATIONS)


def _rows(listing: str) -> Iterator[list[str]]:
    for instruction, kernel in LOOPS.items():
        for strides, usual in ("a packed panel", "true"), ("any strides", "false"):
            loop = _inner_loop(listing, f"{kernel}>::run<6, 4, {usual}>", instruction)
            products = [line for line in loop if line.startswith(instruction)]
            shares = ["" if instruction in LACKS.get(c, ()) else f"{_share(loop, products, c):.0%}" for c in CORES]
            yield [f"`{instruction}`, {strides}", f"{len(products)} of {len(loop)}", *shares]


def main() -> None:
    if missing := [tool for tool in (MCA, "aarch64-linux-gnu-g++") if not shutil.which(tool)]:
        print(f"\nThe estimate for Arm needs {' and '.join(missing)}.")
        return
    subprocess.run(["make", "-s", f"-j{os.cpu_count()}", "-C", ROOT / "tests/native", "arm-libraries"], check=True)
    command = ["aarch64-linux-gnu-objdump", "-dC", "--no-show-raw-insn", str(ROOT / "build/arm/libengine.so")]
    header = ["Inner loop", "Multiplying instructions", *(f"{core} ({chip})" for core, chip in CORES.items())]
    print_table("Estimated share of the multiply peak", header, _rows(subprocess.check_output(command, text=True)))

"""`make test-gpu`: check the GPU path against the CPU, time it against transformers, and print one table."""

import itertools
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import gpu
from benchmarks.common import ROOT, print_table
from briskbert.backends.pytorch.gpus import has_usable_gpu, why_gpu_is_unusable
from briskbert.base.cores import usable_cores

# Each row's title, and a part of the names of its tests. The last takes the rest.
AREAS = {"Library": "test_ops", "Training": "test_training", "Inference": "test_inference", "NCCL": "nccl", "Other": ""}


def check_rows(report):
    counts = {area: Counter() for area in AREAS}
    for case in ElementTree.parse(report).iter("testcase"):
        name, outcomes = f"{case.get('classname')}.{case.get('name')}", {child.tag for child in case}
        outcome = "failed" if outcomes & {"failure", "error"} else "skipped" if "skipped" in outcomes else "passed"
        counts[next(area for area, part in AREAS.items() if part in name)][outcome] += 1
    for area, own in counts.items():
        result = ", ".join(f"{count} {outcome}" for outcome, count in sorted(own.items())) or "none ran"
        yield [f"{area}, against the CPU", "", "", result, "", ""]


def main():
    if not has_usable_gpu():
        return why_gpu_is_unusable() or "PyTorch finds no GPU, so nothing was checked."
    with tempfile.TemporaryDirectory() as folder:
        report, workers = Path(folder, "report.xml"), min(6, usable_cores())
        tests = "tests/test_gpu.py", "tests/kernels/test_ops.py", "-k", "test_gpu or triton"
        flags = "-q", "--tb=short", f"--numprocesses={workers}", f"--junitxml={report}"
        status = subprocess.run([sys.executable, "-m", "pytest", *flags, *tests], cwd=ROOT).returncode
        checks = list(check_rows(report))
    title = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}. "
    title += "The aim is 2x transformers, and half of the peak in training."
    print_table(title, gpu.HEADER, itertools.chain(checks, gpu.rows(gpu.CASES[:1], [128])))
    return status


if __name__ == "__main__":
    sys.exit(main())

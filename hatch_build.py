"""Compiles custom_ops.so into the wheel. Without a compiler the wheel is pure Python, and runs on the plain ops."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CustomOps(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.mkdtemp()
        library = Path(self._scratch, "custom_ops.so")
        command = [
            "make",
            f"-j{os.cpu_count()}",
            "-C",
            f"{self.root}/custom_ops",
            f"OUT={library}",
            f"BUILD={self._scratch}",
        ]
        try:
            subprocess.run(command, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"custom_ops.so did not build ({error}), so briskbert will run on its plain ops.")
            return
        build_data["force_include"][str(library)] = "briskbert/custom_ops.so"
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)

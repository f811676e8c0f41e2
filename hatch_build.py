"""Compiles the optional C extensions for a wheel. Without a compiler, the wheel is pure Python."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension

PACKAGES = {
    "stepwell/_native": [],
    # These let loops be vectorised. Unlike -ffast-math, they keep NaNs and the process's state.
    "stepwell/_training/kernels": [
        *("-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
        "-fvisibility=hidden",
    ],
}
"""The packages that have an extension, and the compiler's options for each."""


def compile_extension(sources: Path, options: list[str], folder: Path) -> Path | None:
    """Build an extension in `folder`, and return its file, or `None` if that failed."""
    extension = Extension(
        "_extension",
        sorted(map(str, sources.glob("*.c"))),
        include_dirs=[numpy.get_include()],
        extra_compile_args=options,
        optional=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(folder)
    command.ensure_finalized()
    command.run()
    built = Path(command.get_ext_fullpath(extension.name))
    return built if built.exists() else None


class ExtensionHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        if os.environ.get("STEPWELL_PURE_PYTHON", "0") not in ("", "0"):
            return
        for package, options in PACKAGES.items():
            sources = Path(self.root, "src", package)
            built = compile_extension(sources, options, Path(self.folder.name, package))
            if built and version == "editable":
                # Removed and not overwritten, since a running program may have it mapped.
                (sources / built.name).unlink(missing_ok=True)
                shutil.copy(built, sources)
            elif built:
                build_data["force_include"][str(built)] = f"{package}/{built.name}"
                build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()

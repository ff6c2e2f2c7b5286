"""Build the extension with nvcc, against a helper library that stays outside the wheel."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# CMake would write this as 80-real;90-real: cubins, and no PTX.
GENCODE = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in (80, 90)]


class BuildWithNvcc(build_ext):
    def build_extension(self, ext):
        helper = Path("build/helper").resolve()
        output = Path(self.get_ext_fullpath(ext.name))
        helper.mkdir(parents=True, exist_ok=True)
        output.parent.mkdir(parents=True, exist_ok=True)

        library = str(helper / "libsaxpy_helper.so")
        self.spawn(["cc", "-shared", "-fPIC", "-g", "-O2", "helper/helper.c", "-o", library])

        flags = ["-shared", "-Xcompiler=-fPIC", "-g", "-O2", "-DPy_LIMITED_API=0x030A0000"]
        includes = ["-Ihelper", f"-I{sysconfig.get_path('include')}"]
        # auditwheel follows the run path to the helper, and copies it into the wheel.
        links = [f"-L{helper}", "-lsaxpy_helper", f"-Xlinker=-rpath={helper}"]
        self.spawn(["nvcc", *flags, *GENCODE, *includes, *ext.sources, *links, "-o", str(output)])


setup(
    ext_modules=[Extension("saxpy._native", ["src/native.cu"], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithNvcc},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)

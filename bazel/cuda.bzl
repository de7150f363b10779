"""The CUDA toolkit, if nvcc is on PATH. `NVCC` in @cuda//:defs.bzl is its path, or empty."""

_BUILD = """
cc_library(
    name = "headers",
    hdrs = glob(["include/*"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _optional_cuda(ctx):
    nvcc = ctx.which("nvcc")
    if nvcc:
        ctx.symlink("%s/include/cuda.h" % nvcc.realpath.dirname.dirname, "include/cuda.h")
    ctx.file("BUILD.bazel", _BUILD)
    ctx.file("defs.bzl", "NVCC = %r\n" % (str(nvcc.realpath) if nvcc else ""))

optional_cuda = repository_rule(_optional_cuda, environ = ["PATH"])

"""The CUDA toolkit, if nvcc 12 or later is on PATH. `NVCC` in @cuda//:defs.bzl is its path, or empty."""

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
    if nvcc and "c++20" not in ctx.execute([nvcc, "--help"]).stdout:
        print("Building without CUDA: %s is older than release 12." % nvcc)
        nvcc = None
    if nvcc:
        ctx.symlink("%s/include/cuda.h" % nvcc.realpath.dirname.dirname, "include/cuda.h")
    ctx.file("BUILD.bazel", _BUILD)
    ctx.file("defs.bzl", "NVCC = %r\n" % (str(nvcc.realpath) if nvcc else ""))

optional_cuda = repository_rule(_optional_cuda, environ = ["PATH"])

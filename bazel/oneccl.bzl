"""Intel's oneCCL, if $CCL_ROOT holds it. `ROOT` in @oneccl//:defs.bzl is that folder, or empty."""

_BUILD = """
cc_library(
    name = "oneccl",
    hdrs = glob(["include/**"]),
    includes = ["include"],
    linkopts = [%r, "-l:libccl.so.1", "-Wl,--allow-shlib-undefined"],
    visibility = ["//visibility:public"],
)
"""

def _optional_oneccl(ctx):
    root = ctx.os.environ.get("CCL_ROOT", "")
    if root and not ctx.path(root + "/include/oneapi/ccl.hpp").exists:
        fail("CCL_ROOT is %s, which has no include/oneapi/ccl.hpp. Unset it to build without oneCCL." % root)
    if root:
        ctx.symlink(root + "/include/oneapi", "include/oneapi")
    ctx.file("BUILD.bazel", _BUILD % ("-L%s/lib" % root))
    ctx.file("defs.bzl", "ROOT = %r\n" % root)

optional_oneccl = repository_rule(_optional_oneccl, environ = ["CCL_ROOT"])

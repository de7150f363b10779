"""The system's libraries as Bazel targets, found through pkg-config. Nothing is downloaded."""

_GLIBC = ["-ldl", "-lrt", "-lm", "-lpthread"]

_ABSEIL = [
    "absl_flat_hash_map",
    "absl_flat_hash_set",
    "absl_status",
    "absl_statusor",
    "absl_str_format",
    "absl_strings",
    "absl_time",
]

def _link_flags(ctx, packages):
    result = ctx.execute(["pkg-config", "--static", "--libs"] + packages)
    if result.return_code:
        fail("%sRun ./dev setup to install what the build needs." % result.stderr)
    return [f for f in result.stdout.strip().split(" ") if f.startswith("-l") and f not in _GLIBC]

def _shared_link_flag(ctx, packages):
    return ",".join(["-Wl", "--as-needed"] + _link_flags(ctx, packages))

def _archive(ctx, name):
    """Ubuntu 24.04 has libcares_static.a in place of libcares.a."""
    folder = ctx.execute(["pkg-config", "--variable=libdir", "libcares"]).stdout.strip()
    names = ["lib%s.a" % name, "lib%s_static.a" % name]
    return ([each for each in names if ctx.path("%s/%s" % (folder, each)).exists] + names)[0]

def _static_link_flag(ctx, packages):
    """Links the packages' archives, so that the wheel needs none of them installed."""
    archives = {"-l:" + _archive(ctx, flag[2:]): None for flag in _link_flags(ctx, packages)}

    # One comma-joined flag, which Bazel can neither reorder nor deduplicate.
    return ",".join(["-Wl", "--start-group"] + archives.keys() + ["--end-group"])

def _library(name, linkopts = [], defines = []):
    return "cc_library(name = %r, linkopts = %r, defines = %r)" % (name, linkopts + ["-pthread"], defines)

def _python_headers(ctx):
    """Any version from 3.10 will do, since the extension keeps to the stable ABI."""
    folder = ctx.execute(["pkg-config", "--variable=includedir", "python3"]).stdout.strip()
    version = ctx.execute(["pkg-config", "--modversion", "python3"]).stdout.strip()
    if not version:
        fail("Python's headers are missing. Run ./dev setup to install what the build needs.")
    ctx.symlink("%s/python%s" % (folder, version), "python")
    return "cc_library(name = 'python_headers', hdrs = glob(['python/**']), includes = ['python'])"

def _system_libraries(ctx):
    tools = ["protoc", "grpc_cpp_plugin"]
    for tool in tools:
        if not ctx.which(tool):
            fail("%s is not on PATH. Run ./dev setup to install what the build needs." % tool)
        ctx.symlink(ctx.which(tool), tool)
    ctx.file("BUILD.bazel", "\n".join([
        "package(default_visibility = ['//visibility:public'])",
        "exports_files(%r)" % tools,
        _python_headers(ctx),
        _library("absl", [_static_link_flag(ctx, _ABSEIL)]),
        # For shared libraries, as their first dependency: Debian's archives are not relocatable.
        _library("absl_shared", [_shared_link_flag(ctx, _ABSEIL)]),
        _library("catch2"),
        _library("crypto", [_static_link_flag(ctx, ["libcrypto"])]),
        _library("gloo", ["-lgloo"]),
        _library("grpc", [_static_link_flag(ctx, ["grpc++", "protobuf", "re2"] + _ABSEIL)]),
        # Not shared, or the NCCL plug-ins that the agent loads would get our hwloc for the host's.
        _library("hwloc", ["-Wl,-l:libhwloc.a,-l:libudev.so.1"]),
        _library("protobuf", [_static_link_flag(ctx, ["protobuf"])]),
        _library("spdlog", defines = ["SPDLOG_FMT_EXTERNAL", "FMT_HEADER_ONLY"]),
        _library("ssl", [_static_link_flag(ctx, ["libssl"])]),
    ]))

system_libraries = repository_rule(_system_libraries, environ = ["PKG_CONFIG_LIBDIR"], local = True)

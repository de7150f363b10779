"""Macros for generated code and tests."""

def proto_cc_library(name, src, grpc = False, **kwargs):
    """Compiles one self-contained .proto file, with its gRPC services if `grpc` is set."""
    stem = src[:-len(".proto")]
    kinds = [".pb", ".grpc.pb"] if grpc else [".pb"]
    command = "$(location @sys//:protoc) -I. --cpp_out=$(GENDIR) $<"
    if grpc:
        command += " --grpc_out=$(GENDIR) --plugin=protoc-gen-grpc=$(location @sys//:grpc_cpp_plugin)"
    native.genrule(
        name = name + "_sources",
        srcs = [src],
        outs = [stem + kind + ending for kind in kinds for ending in [".h", ".cc"]],
        cmd = command,
        tools = ["@sys//:grpc_cpp_plugin", "@sys//:protoc"],
    )
    native.cc_library(
        name = name,
        srcs = [stem + kind + ".cc" for kind in kinds],
        hdrs = [stem + kind + ".h" for kind in kinds],
        deps = ["@sys//:grpc" if grpc else "@sys//:protobuf"],
        **kwargs
    )

def catch_test(name, srcs, deps, sanitize = True, **kwargs):
    """A Catch2 test. With `sanitize` it also runs under ASan and TSan, which gRPC does not survive."""
    native.cc_test(
        name = name,
        size = "medium",
        srcs = srcs,
        copts = ["-O0"],  # Catch2's macros take far longer to optimise than to run.
        tags = ["sanitize"] if sanitize else [],
        deps = deps + ["//tests:catch_main"],
        **kwargs
    )

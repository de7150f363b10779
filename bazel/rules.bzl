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

def catch_test(name, srcs, deps, sanitize = True, threads = True, tags = [], **kwargs):
    """A Catch2 test.

    With `sanitize` it also runs under ASan and, if it has `threads`, under TSan. Debian's gRPC survives
    neither.
    """
    native.cc_test(
        name = name,
        size = "medium",
        timeout = "long",  # They run at a low priority, beside pytest.
        srcs = srcs,
        copts = ["-O0"],  # Catch2's macros take far longer to optimise than to run.
        tags = tags + (["sanitize"] if sanitize else []) + ([] if threads else ["one_thread"]),
        deps = deps + ["//tests:catch_main"],
        **kwargs
    )

def _chosen_objects(ctx):
    info = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps])
    objects = []
    for linker_input in info.linking_context.linker_inputs.to_list():
        for library in linker_input.libraries:
            for file in library.pic_objects or []:
                path = file.owner.package + "/" + file.basename
                if path.startswith(tuple(ctx.attr.only)):
                    objects.append(file)
    return [DefaultInfo(files = depset(objects)), CcInfo(compilation_context = info.compilation_context)]

chosen_objects = rule(
    _chosen_objects,
    doc = """Some of the object files of `deps` and their dependencies. Bazel never compiles the rest.

    `only` lists prefixes of the sources' paths, without the ending .cc. Name the target in
    `srcs` for the objects, and in `deps` for the headers. It brings none of the system's libraries.
    """,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo]),
        "only": attr.string_list(),
    },
)

"""Compiles many source files as a few, which is several times faster under the sanitizers."""

_Sources = provider(fields = ["files"])

def _collect_sources(_target, ctx):
    own = [file for file in getattr(ctx.rule.files, "srcs", []) if file.extension == "cc"]
    below = [dep[_Sources].files for dep in getattr(ctx.rule.attr, "deps", [])]
    return [_Sources(files = depset(own, transitive = below))]

_sources_aspect = aspect(_collect_sources, attr_aspects = ["deps"])

def _joined_sources(ctx):
    sources = depset(transitive = [dep[_Sources].files for dep in ctx.attr.deps]).to_list()
    sources = [file for file in sources if not file.short_path.startswith(tuple(ctx.attr.omit))]
    includes_by_folder = {}
    for file in sources:
        folder = file.short_path.partition("/")[0]
        includes_by_folder.setdefault(folder, []).append('#include "%s"\n' % file.short_path)
    joined = []
    for folder, includes in includes_by_folder.items():
        joined.append(ctx.actions.declare_file("%s/%s/joined.cc" % (ctx.label.name, folder)))
        ctx.actions.write(joined[-1], "".join(includes))
    included = CcInfo(compilation_context = cc_common.create_compilation_context(headers = depset(sources)))
    info = cc_common.merge_cc_infos(cc_infos = [included] + [dep[CcInfo] for dep in ctx.attr.deps])
    return [DefaultInfo(files = depset(joined)), CcInfo(compilation_context = info.compilation_context)]

joined_sources = rule(
    _joined_sources,
    doc = """The sources of `deps` and their dependencies, as one file for each top-level folder.

    So two files of one folder must not define the same local name. `omit` lists prefixes of the paths
    to leave out. Name the target in `srcs` for the sources, and in `deps` for the headers.
    """,
    attrs = {
        "deps": attr.label_list(providers = [CcInfo], aspects = [_sources_aspect]),
        "omit": attr.string_list(),
    },
)

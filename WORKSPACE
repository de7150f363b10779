workspace(name = "hvd")

load("//bazel:cuda.bzl", "optional_cuda")
load("//bazel:oneccl.bzl", "optional_oneccl")
load("//bazel:system.bzl", "system_libraries")

system_libraries(name = "sys")

optional_cuda(name = "cuda")

optional_oneccl(name = "oneccl")

# Bazel would download these rule sets. The build uses native rules alone, so stand-ins do.
[
    local_repository(
        name = name,
        path = "bazel/stand_ins/" + folder,
    )
    for name, folder in [
        ("bazel_skylib", "skylib"),
        ("remote_coverage_tools", "coverage"),
        ("rules_cc", "rules_cc"),
        ("rules_java", "rules_java"),
        ("rules_python", "rules_python"),
    ]
]

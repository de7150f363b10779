"""What hvd does in every Python that has it installed. hvd.pth imports this: keep it light."""

import os
import sys

TYPE_CHECKING = False  # Importing typing would add milliseconds to each start.
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


class _HorovodMetadata:
    """Answers importlib.metadata for the name "horovod". It lists nothing, so pip sees none."""

    def find_spec(self, *_: "Any") -> None:
        return None

    def find_distributions(self, context: "Any" = None) -> "Iterator[Any]":
        if (getattr(context, "name", None) or "").lower() == "horovod":
            from horovod.common.distribution import Horovod

            yield Horovod()


class _AfterImport:
    """Lets horovod.common.rank_hooks act once a program under hvdrun has imported one of these."""

    MODULES = ("torch", "mpi4py.MPI")

    def find_spec(self, name: str, *where: "Any") -> "Any":
        if name not in self.MODULES:
            return None
        specs = (each.find_spec(name, *where) for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, specs), None)
        if spec and spec.origin:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: "Any") -> None:
                execute(module)
                from horovod.common import rank_hooks

                rank_hooks.after_import(name)

            spec.loader.exec_module = execute_and_adapt
        return spec


sys.meta_path.append(_HorovodMetadata())
if "HVD_DEBUGGER" in os.environ:  # Only hvdrun sets it.
    sys.meta_path.insert(0, _AfterImport())

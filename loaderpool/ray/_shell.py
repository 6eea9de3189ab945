"""The actors' class. It is sent by value, so that a node without this loaderpool can still say what it has."""

from typing import Any


def make_shell() -> type:
    class LoaderpoolWorker:
        """Its methods may use no global of this module, which would have to be imported."""

        def __init__(self) -> None:
            self._host: Any = None

        @staticmethod
        def version() -> str:
            import importlib

            try:
                return f"loaderpool {importlib.import_module('loaderpool').__version__}"
            except Exception as error:
                return f"no loaderpool that can be imported ({type(error).__name__}: {error})"

        async def describe(self) -> tuple[str, str, str]:
            import socket

            import ray

            return ray.get_runtime_context().get_node_id(), socket.gethostname(), self.version()

        async def call(self, method: str, *arguments: Any) -> Any:
            if self._host is None:
                from loaderpool.ray._host import Host

                self._host = Host()
            return await getattr(self._host, method)(*arguments)

    return LoaderpoolWorker

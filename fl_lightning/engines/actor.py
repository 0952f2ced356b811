"""What lives in a Ray actor's process. It imports torch itself, so that it can do so quickly."""

import sys
from typing import TYPE_CHECKING, Any

import fl_lightning
from fl_lightning.errors import InputError
from fl_lightning.machine import lasting_objects
from fl_lightning.plugins.loading import import_users
from fl_lightning.plugins.references import name_key

if TYPE_CHECKING:
    from fl_lightning.engines.worker import Job


class Actor:
    def __init__(self) -> None:
        with lasting_objects():
            import lightning.pytorch  # noqa: F401

            from fl_lightning.engines.worker import Worker
        self._new_worker = Worker

    def prepare(self, version: str, path: list[str], own_names: dict[str, str]) -> None:
        """Import the user's code, without which the job cannot be unpickled."""
        if version != fl_lightning.__version__:
            raise InputError(f"a node has fl-lightning {fl_lightning.__version__}, not {version}")
        sys.path += [entry for entry in path if entry not in sys.path]
        for table, name in own_names.items():
            try:
                import_users(name)
            except ValueError as error:
                raise InputError(f"{name_key(table)} = {name}, on a worker: {error}") from None

    def start(self, job: "Job", clients: list[int]) -> None:
        self._worker = self._new_worker(job, clients)

    def handle(self, envelopes: list[Any], *contents: Any) -> list[Any]:
        from fl_lightning.engines.parcels import reply_parcel, with_contents

        return [*map(reply_parcel, self._worker.handle(with_contents(envelopes, contents)))]

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._worker, method)(*arguments)

"""What all of our Flower Grids have in common. No torch here."""

from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fl_lightning.wire.flower_private import Run


class BaseGrid(Grid):
    def __init__(self, run: Run, node_ids: Iterable[int] = ()) -> None:
        self._run, self._node_ids = run, list(node_ids)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def get_node_ids(self) -> Iterable[int]:
        return list(self._node_ids)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

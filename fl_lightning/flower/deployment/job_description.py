"""What the server tells a node of Flower's own runtimes before it can train."""

import json
from dataclasses import dataclass
from typing import Self

from fl_lightning.codecs.payload import Payload, part
from fl_lightning.tasks.spec import TaskSpec

RESTARTED = "this node has restarted, and must be sent the job description again"


@dataclass(frozen=True)
class JobDescription:
    task: TaskSpec
    """A node with data of its own cannot work out the classes or the scale of the pixels."""
    model_fingerprint: str

    def write(self) -> Payload:
        task = json.dumps(self.task.to_dict()).encode()
        return {"task": task, "model": self.model_fingerprint.encode()}

    @classmethod
    def read(cls, payload: Payload) -> Self:
        task = TaskSpec.from_dict(json.loads(part(payload, "task")))
        return cls(task, part(payload, "model").decode())

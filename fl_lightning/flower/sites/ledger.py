"""What a site has given away under `[privacy]`.

A site's other state goes back when its server does. This never does, so that a round which is asked
for twice cannot reveal more than the job allows.
"""

import hashlib
import hmac
import json
import logging
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from fl_lightning.codecs.payload import Payload
from fl_lightning.codecs.trees import dump_tree
from fl_lightning.data.batches import Shard
from fl_lightning.engines.node import Node
from fl_lightning.errors import ShareableError
from fl_lightning.link.store import Store
from fl_lightning.privacy.accountant import Budget
from fl_lightning.privacy.aggregation import is_step
from fl_lightning.privacy.masks import REFUSED
from fl_lightning.runs.layout import replacing

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self, folder: Path, shard: Shard) -> None:
        """Raises a ShareableError if the site has already trained on other terms."""
        self._path, privacy = folder / "privacy.json", shard.config.privacy
        self._budget = (
            Budget.of(shard.config, shard.client, len(shard)) if privacy.has_budget else None
        )
        terms = [privacy.secure_aggregation, *(self._budget or ())]
        self._notes: dict[str, Any] = {"secret": secrets.token_hex(32), "trained": [], "sums": {}}
        if self._path.exists():
            self._notes = json.loads(self._path.read_bytes())
        if (self._notes["trained"] or self._notes["sums"]) and self._notes["terms"] != terms:
            raise ShareableError(
                "the site has already trained under other [privacy] settings, or a budget for "
                "other rounds; only another --state would begin anew"
            )
        self._notes["terms"] = terms
        if self._budget:
            self._save()

    @property
    def secret(self) -> bytes | None:
        """Under DP-SGD, the key of all that the server must not foresee."""
        return bytes.fromhex(self._notes["secret"]) if self._budget else None

    def serve(
        self, node: Node, request: str, payload: Payload, round_: int, store: Store
    ) -> Payload:
        """Return the client's reply to a request of this id, once that has been noted."""
        if is_step(payload) or not (self._budget and self.secret):
            reply = node.client.serve(payload, round_, node.shard, store)
            return self._once(payload, round_, reply) if "reveal" in reply else reply
        # The same request gets the same noise, and so costs nothing more.
        name = hashlib.sha256(dump_tree([request, round_, payload])).hexdigest()[:32]
        trained = self._notes["trained"]
        if name not in trained and len(trained) >= self._budget.turns:
            raise ShareableError(f"it has spent all of privacy.epsilon, in {len(trained)} rounds")
        secret = int.from_bytes(hmac.digest(self.secret, name.encode(), "sha256"))
        reply = node.client.serve(payload, round_, replace(node.shard, secret=secret), store)
        if name not in trained and "stale" not in reply:
            trained.append(name)
            self._save()
        return reply

    def _once(self, request: Payload, round_: int, reply: Payload) -> Payload:
        """Two sums of one round's changes, over different sites, would give away the difference."""
        name, counted = f"{round_} {'sizes' if 'keys' in reply else 'changes'}", request["counted"]
        if self._notes["sums"].setdefault(name, counted.hex()) != counted.hex():
            log.warning("round %d has already been summed over other sites", round_)
            return dict(REFUSED)
        self._save()
        return reply

    def _save(self) -> None:
        with replacing(self._path) as file:
            Path(file.name).chmod(0o600)
            file.write(json.dumps(self._notes).encode())

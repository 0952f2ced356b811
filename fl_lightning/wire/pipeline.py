"""A run's uplink and downlink, as its server and its clients both build them from the config."""

from dataclasses import replace
from typing import Any

from fl_lightning.codecs.compose import build_stage, with_feedback
from fl_lightning.codecs.spec import ModelSpec, Role
from fl_lightning.seeding import Draw
from fl_lightning.settings.config import Config
from fl_lightning.wire.replica import DownlinkFormat
from fl_lightning.wire.uplink import Uplink


def build_uplink(config: Config, spec: ModelSpec, **settings: Any) -> Uplink:
    """`settings` replace the codec's own."""
    coding = config.coding("uplink")
    stage = build_stage(replace(coding, settings={**coding.settings, **settings}))
    return Uplink(with_feedback(stage, coding.feedback), spec)


def build_downlink_format(config: Config, spec: ModelSpec) -> DownlinkFormat:
    """A `Downlink` does its own error feedback, since it knows each replica's error anyway."""
    coding = config.coding("downlink")
    stage = with_feedback(
        build_stage(coding), "none" if coding.feedback == "ef" else coding.feedback
    )
    return DownlinkFormat(stage, spec, config.seed, min(coding.lanes, config.data.clients))


def uplink_key(config: Config, uplink: Uplink, round_: int, version: int, client: int) -> int:
    """Coded statistics build on the model. With its version in the key, no other one will do."""
    builds_on_model = Role.STATISTIC in uplink.coded.roles.values() or uplink.codec.take_back < 1
    return Draw(config.seed, "uplink", round_, version if builds_on_model else 0, client).key

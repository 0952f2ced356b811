"""Flower's legacy messages as records that the rest of this package understands.

A legacy message has a list of serialized arrays, and a dict of config or metrics. Our code rides as
the last of that list, and our header in that dict.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, GetPropertiesRes, Parameters, Status

from fl_lightning.flower.compression.records import OURS, code_array
from fl_lightning.wire.flower_private import SType, recorddict_compat

ARRAYS, CONFIG = "arrays", "config"
Answer = Callable[[Message, Context], Message]
_OK = Status(Code.OK, "")
_EMPTY_REPLIES: dict[str, Callable[[], RecordDict]] = {
    "fit": lambda: recorddict_compat.fitres_to_recorddict(
        FitRes(_OK, Parameters([], SType.NUMPY), 0, {}), keep_input=True
    ),
    "evaluate": lambda: recorddict_compat.evaluateres_to_recorddict(EvaluateRes(_OK, 0.0, 0, {})),
    "getproperties": lambda: recorddict_compat.getpropertiesres_to_recorddict(
        GetPropertiesRes(_OK, {})
    ),
}


def to_content(parameters: Parameters | None, values: Mapping[str, Any]) -> RecordDict:
    ours = {key.removeprefix(OURS): value for key, value in values.items() if key.startswith(OURS)}
    theirs = {key: value for key, value in values.items() if not key.startswith(OURS)}
    content = RecordDict({CONFIG: ConfigRecord(theirs)})
    if parameters is not None:
        content[ARRAYS] = _to_record(parameters, may_be_coded=bool(ours))
    if ours:
        content[OURS] = ConfigRecord(ours)
    return content


def _to_record(parameters: Parameters, *, may_be_coded: bool) -> ArrayRecord:
    arrays = {}
    for number, data in enumerate(parameters.tensors):
        if parameters.tensor_type == SType.NUMPY and data.startswith(np.lib.format.MAGIC_PREFIX):
            stream = io.BytesIO(data)
            is_short = np.lib.format.read_magic(stream) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0
                if is_short
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = read(stream)
            arrays[str(number)] = Array(str(dtype), shape, SType.NUMPY, data)
        elif parameters.tensor_type == SType.NUMPY and may_be_coded:
            arrays[OURS] = code_array(data)
        else:
            arrays[str(number)] = Array("", (), "bytes", data)
    return ArrayRecord(arrays)


def tensors_of(content: RecordDict) -> list[bytes]:
    return [array.data for array in content.array_records.get(ARRAYS, {}).values()]


def values_of(content: RecordDict) -> dict[str, Any]:
    header = {OURS + key: value for key, value in content.get(OURS, {}).items()}
    return {**content.get(CONFIG, {}), **header}


def kind_of(content: RecordDict) -> str | None:
    """Return "fit", "evaluate" or "getproperties" for such a legacy request."""
    return next((kind for kind in _EMPTY_REPLIES if f"{kind}ins.config" in content), None)


def respond(
    kind: str,
    message: Message,
    context: Context,
    answer: Answer,
    mod: Callable[[Message, Context, Answer], Message],
) -> Message:
    """Run a mod that knows only the Message API's records around a legacy app."""
    request_keys = f"{kind}ins.parameters", f"{kind}ins.config"
    reply_keys = (
        f"{kind}res.parameters",
        f"{kind}res.{'properties' if kind == 'getproperties' else 'metrics'}",
    )
    if OURS not in message.content[request_keys[1]] and kind != "fit":
        return answer(message, context)
    request, replies = message.content, []

    def legacy_answer(message: Message, context: Context) -> Message:
        message.content = _written(message.content, request, request_keys)
        reply = answer(message, context)
        if reply.has_content() and reply_keys[1] in reply.content:
            replies.append(reply.content)
            reply.content = _read(reply.content, reply_keys)
        return reply

    message.content = _read(request, request_keys)
    reply = mod(message, context, legacy_answer)
    if reply.has_content() and (replies or OURS in reply.content):
        reply.content = _written(
            reply.content, replies[0] if replies else _EMPTY_REPLIES[kind](), reply_keys
        )
    return reply


def _parameters(legacy: RecordDict, key: str) -> Parameters | None:
    record = legacy.array_records.get(key)
    return None if record is None else recorddict_compat.arrayrecord_to_parameters(record, True)


def _read(legacy: RecordDict, keys: Sequence[str]) -> RecordDict:
    """Any other records, such as secure aggregation's, stay in view."""
    others = {key: record for key, record in legacy.items() if key not in keys}
    return RecordDict({**others, **to_content(_parameters(legacy, keys[0]), legacy[keys[1]])})


def _written(content: RecordDict, legacy: RecordDict, keys: Sequence[str]) -> RecordDict:
    """Return the legacy records with the arrays and the values of `content`."""
    written = RecordDict({**legacy, keys[1]: ConfigRecord(values_of(content))})
    if (parameters := _parameters(legacy, keys[0])) and parameters.tensors:
        parameters = replace(parameters, tensors=tensors_of(content))
        written[keys[0]] = recorddict_compat.parameters_to_arrayrecord(parameters, True)
    return written

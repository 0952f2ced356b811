"""A folder without a record gives the run's own figures, or none."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import pytest

from fl_lightning import InputError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.settings.earlier import former_values
from tests.jobs import REPOSITORY, read_metrics
from tests.runs.stored import change, contents, original, stored_run, zeroed

FIRST = REPOSITORY / "tests/stored/format-1/topk-feedback"
ROWS = [{name: json.loads(cell) for name, cell in row.items()} for row in read_metrics(FIRST)]


def saved(edit=list, cell=str, delimiter=",", encoding="utf-8"):
    """Return what a spreadsheet does to a file: `edit` changes its lines, `cell` each number."""

    def save(data):
        headings, *lines = csv.reader(data.decode().splitlines())
        table = edit([headings, *([text and cell(text) for text in line] for line in lines)])
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(table)
        return text.getvalue().encode(encoding)

    return save


def first_column_reversed(table):
    firsts = [table[0][0], *(line[0] for line in table[:0:-1])]
    return [[first, *line[1:]] for first, line in zip(firsts, table, strict=True)]


HARMLESS = {
    "sorted": saved(lambda table: [table[0], *table[:0:-1]]),
    "columns moved": saved(lambda table: [line[::-1] for line in table], encoding="utf-8-sig"),
}
HARMFUL = {
    "rounded": saved(cell=lambda text: f"{float(text):.2f}"),
    "decimal commas": saved(cell=lambda text: text.replace(".", ","), delimiter=";"),
    "utf-16": saved(delimiter="\t", encoding="utf-16"),
    "filtered": saved(lambda table: table[:-1]),
    "column deleted": saved(lambda table: [[line[0], *line[2:]] for line in table]),
    "round sorted alone": saved(first_column_reversed),
    "deleted": None,
}


def first_release(*, checkpoint=True):
    ignored = shutil.ignore_patterns(*([] if checkpoint else ["checkpoint"]))
    return RunFolder.existing(shutil.copytree(FIRST, "a", ignore=ignored))


def test_the_record_is_written_once_and_then_outlasts_the_files_it_came_from():
    folder = first_release()
    assert folder.result().metrics == ROWS
    assert contents().keys() - contents(FIRST).keys() == {"record.json"}
    shutil.rmtree("a/checkpoint")
    Path("a/metrics.csv").unlink()
    change(Path("a/model.safetensors"), zeroed)
    assert folder.result().metrics == ROWS
    with pytest.raises(InputError, match=r"a/model\.safetensors is damaged"):
        folder.checked_model()


def test_a_folder_that_cannot_be_written_to_still_opens(monkeypatch):
    def refuse(_):
        raise PermissionError  # permissions would not stop root

    folder = first_release()
    monkeypatch.setattr(os, "fsync", refuse)
    assert folder.result().metrics == ROWS
    assert contents() == contents(FIRST)


def test_a_model_that_was_damaged_before_is_not_recorded_as_sound():
    folder = first_release()
    change(Path("a/model.safetensors"), zeroed)
    with pytest.raises(InputError, match=r"a/model\.safetensors is damaged"):
        folder.checked_model()
    shutil.copy(FIRST / "model.safetensors", "a")
    assert folder.checked_model() == Path("a/model.safetensors")


@pytest.mark.parametrize("how", HARMLESS | HARMFUL)
@pytest.mark.parametrize("checkpoint", [True, False])
def test_a_table_from_a_spreadsheet_gives_the_exact_rows_or_none(how, checkpoint):
    folder = first_release(checkpoint=checkpoint)
    change(Path("a/metrics.csv"), (HARMLESS | HARMFUL)[how])
    if checkpoint or how in HARMLESS:
        assert folder.result().metrics == ROWS
    else:
        with pytest.raises(InputError, match=r"a/metrics\.csv is not what the run wrote"):
            folder.result()
        assert not Path("a/record.json").exists()


@pytest.mark.parametrize(
    "key", ["accuracy", "best_accuracy", "uplink_bytes", "saving", "parameters", "wall_seconds"]
)
@pytest.mark.parametrize("checkpoint", [True, False])
def test_an_edited_summary_gives_no_figure(key, checkpoint):
    folder, name = first_release(checkpoint=checkpoint), f'"{key}": '.encode()
    change(Path("a/summary.json"), lambda data: data.replace(name, name + b"1"))
    with pytest.raises(InputError, match="summary"):
        folder.result()


def test_an_edited_record_is_not_believed():
    change(stored_run() / "record.json", lambda data: data.replace(b'"loss": ', b'"loss": 1'))
    assert RunFolder.existing("a").result().metrics == original().metrics


def test_only_the_first_release_took_the_upper_byte_of_a_pixel():
    assert former_values({"data": {"name": "folder"}})["data.window"] == [0, 65536]
    assert former_values({"data": {"name": "folder"}, "task": {}})["data.window"] == []

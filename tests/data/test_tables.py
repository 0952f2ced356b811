import gzip
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_absolute_error

import fl_lightning
from fl_lightning import machine
from fl_lightning.cli.dry_run import print_job
from fl_lightning.data.federation import load_federation
from fl_lightning.models.build import build_model
from fl_lightning.settings.reader import read_config
from tests.tasks.jobs import BASE, run, trained

JOB = {"data.name": "csv", "data.root": "t.csv", "data.target": "price", "model.name": "mlp"}


def houses(count=60):
    rng = np.random.default_rng(0)
    area = rng.uniform(500, 3000, count).round(1)
    return pd.DataFrame(
        {
            "area": area,
            "rooms": np.where(np.arange(count) % 7, rng.integers(1, 6, count), np.nan),
            "town": rng.choice(["Köln", "Saint-Étienne", "Bath, Spa"], count),
            "sold": pd.Timestamp("2024-01-13") + pd.to_timedelta(np.arange(count), "D"),
            "price": (200 * area + rng.normal(0, 5000, count)).round(2),
        }
    )


def federation(content=None, overrides=None):
    if content is not None:
        Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_federation(read_config("digits", BASE | JOB | (overrides or {})))


def _with_money(table):
    return table.assign(
        price=table.price.map("${:,.2f}".format), area=table.area.map("{:,}".format)
    )


SAVED = {
    "excel-utf8": lambda t: t.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"),
    "excel-german": lambda t: t.to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    ).encode("cp1252"),
    "excel-unicode-text": lambda t: t.to_csv(index=False, sep="\t").encode("utf-16"),
    "american-dates": lambda t: t.to_csv(index=False, date_format="%m/%d/%Y"),
    "excel-dates": lambda t: t.to_csv(index=False, date_format="%d-%b-%y"),
    "long-dates": lambda t: t.to_csv(index=False, date_format="%B %d, %Y"),
    "two-spellings": lambda t: t.to_csv(index=False).replace("ö", "o\u0308", 3),
    "no-break-spaces": lambda t: t.to_csv(index=False).replace(" Spa", "\xa0Spa", 3),
    "old-mac": lambda t: t.to_csv(index=False, lineterminator="\r"),
    "pandas-index": lambda t: t.to_csv(),
    "r": lambda t: t.to_csv(quoting=2, na_rep="NA"),
    "title": lambda t: "House sales, by price\n\n" + t.to_csv(index=False),
    "separator-line": lambda t: "sep=;\n" + t.to_csv(index=False, sep=";"),
    "empty-rows": lambda t: t.to_csv(index=False) + ",,,,\n\n,,,,\n",
    "empty-columns": lambda t: t.to_csv(index=False).replace("\n", ",,\n"),
    "total": lambda t: t.to_csv(index=False) + "Total,,,,12345678\n",
    "total-and-average": lambda t: (
        t.to_csv(index=False) + f",,Total,,{t.price.sum():.0f}\n,,Average,,{t.price.mean():.0f}\n"
    ),
    "money": lambda t: _with_money(t).to_csv(index=False),
    "heading": lambda t: t.rename(columns={"price": " Price "}).to_csv(index=False),
    "text-id": lambda t: t.assign(ID=[7, *(f"h{n}" for n in range(59))]).to_csv(index=False),
    "id": lambda t: t.assign(house_id=range(100, 160)).to_csv(index=False),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_is_the_same_data_as_a_clean_one(save):
    clean = federation(houses().to_csv(index=False))
    assert federation(save(houses())).fingerprint() == clean.fingerprint()


def test_inputs_and_targets_are_scaled_by_the_training_rows_alone():
    Path("train.csv").write_text("x,kind,price\n1,a,10.5\n3,b,30.5\n,a,10.5\n,b,30.5\n")
    Path("test.csv").write_text("price,kind,x\n40.5,new,6\n")
    test = federation(None, {"data.root": "."}).held_out["test"]
    # x has mean 2 and deviation 1, and a flag for gaps; the price has 20.5 and 10.
    assert test.inputs.tolist() == [[4.0, 0.0, 0.0, 0.0]]
    assert test.labels.tolist() == [[2.0]]


def test_scores_are_in_the_users_units():
    table = houses(200)
    table[:150].to_csv("train.csv", index=False)
    table[150:].to_csv("test.csv", index=False)
    job = JOB | {"data.root": ".", "train.rounds": 10}
    result, data = run(job), federation(None, job)
    model = trained(lambda: build_model(read_config("digits", BASE | job), data.task), result)
    known = table.price[:150]
    prices = model(data.held_out["test"].inputs).double() * known.std(ddof=0) + known.mean()
    error = mean_absolute_error(table.price[150:], prices)
    assert result.metrics[-1]["mae"] == pytest.approx(error, rel=1e-5)
    assert result.metrics[-1]["r2"] > 0.9


def test_clients_by_a_column_hold_their_own_rows_and_never_see_that_column():
    table = houses()
    job = {"data.client_column": "town", "data.clients": 3}
    data = federation(table.to_csv(index=False), job)
    assert data.client_names == ("Bath, Spa", "Köln", "Saint-Étienne")
    assert [column["name"] for column in data.task.columns] == ["area", "rooms", "sold"]
    for client, town in enumerate(data.client_names):
        tested = data.held_out["test"].labels[data.test_owners == client]
        own = torch.cat([data.share(client).labels, tested]).double()
        prices = own * data.task.target_std[0] + data.task.target_mean[0]
        assert sorted(prices[:, 0]) == pytest.approx(sorted(table.price[table.town == town]))


def test_a_data_frame_and_a_hugging_face_dataset_are_the_same_data_as_their_csv():
    datasets = pytest.importorskip("datasets")
    expected = federation(houses().to_csv(index=False)).fingerprint()
    for data in (houses(), datasets.Dataset.from_pandas(houses())):
        assert federation(None, {"data.name": data}).fingerprint() == expected


def test_a_partitioner_of_flwr_datasets_gives_the_clients():
    partitioners = pytest.importorskip("flwr_datasets.partitioner")
    datasets, table = pytest.importorskip("datasets"), houses()
    partitioner = partitioners.NaturalIdPartitioner("town")
    partitioner.dataset = datasets.Dataset.from_pandas(table[:45])
    own = partitioner, datasets.Dataset.from_pandas(table[45:])
    data = federation(None, {"data.name": own, "data.clients": 3})
    assert sorted(data.sizes) == sorted(table.town[:45].value_counts())


@pytest.mark.parametrize(
    ("cells", "task", "classes"),
    [
        (["no", "yes"], "classification", ("no", "yes")),
        (["1", "2", "3"], "classification", ("1", "2", "3")),
        (["=1+1", "None"], "classification", ("=1+1", "None")),
        (["0.5", "7"], "regression", ("price",)),
    ],
)
def test_the_task_follows_from_the_target(cells, task, classes):
    rows = "".join(f"{row % 5},{cells[row % len(cells)]}\n" for row in range(30))
    spec = federation("x,price\n" + rows).task
    assert (spec.name, spec.classes) == (task, classes)


@pytest.mark.parametrize("both", ["drama|comedy", "\"['drama', 'comedy']\""])
def test_a_column_of_lists_is_a_multilabel_target(both):
    content = "x,price\n" + f"1,{both}\n2,\n3,drama\n" * 5
    data = federation(content, {"task.name": "multilabel"})
    assert data.task.classes == ("comedy", "drama")
    assert set(map(tuple, data.train.labels.tolist())) == {(1, 1), (0, 0), (0, 1)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x,cost\n1,2\n", "no column price; set data.target to one of x, cost"),
        ("x,x,price\n1,2,3\n", "two columns called x"),
        ("x,price\n", "no usable row"),
        ("x,price\n" + "1,0.5\n" * 20 + "l2,0.7\n", "x holds numbers, but row 22 has 'l2'"),
        ("x,price\n1,0.5\n2,0.7,9\n", "more cells than the heading"),
        ("x;price\n1.234;1.500\n2.345;2.500\n", "which is its decimal mark"),
        ("x,price\n" + "01/02/2024,0.5\n03/04/2024,0.7\n" * 3, "in no clear order"),
        ("x,price\n1,10\n2,20\n3,50\n", "task.name=classification or regression"),
        ("x,price\n1,Yes\n2,yes\n3,no\n", "both Yes and yes"),
        ("x,price\n" + "inf,0.5\n2,0.7\n" * 3, "x is infinite in row 2"),
        ("x,price\n" + "".join(f"{n},0.5\n<8,0.7\n" for n in range(30)), "has '<8'.*data.missing"),
        ("x,price\n" + "".join(f"{n} kg,0.5\n" for n in range(30)), "only once.*data.ignore"),
        ("x,price\n" + "01234,0.5\n90210,0.7\n" * 3, "01234, which may be a code.*categorical"),
        ("x,price\n" + "$1,0.5\n€1,0.7\n" * 3, r"both \$ and €"),
        ("x,price\n" + "NA,0.5\n,0.7\nEU,1\n" * 3, "x has NA, which may be a value or a gap"),
        ("x,price\n" + "1,NA\n2,EU\n3,AS\n" * 3, "price has NA, which may be a value or a gap"),
        ("x,price\n" + "2024-01-01 09:00 XYZ,0.5\n" * 6, "order or time zone"),
        ('x,price\na,0.5\n"b,0.7\nc,0.1\n"d,0.2\n', "line 3 has a stray quote"),
        ('x,price\na,0.5\n",0.7\nc,0.1\n",0.2\n', "line 3 has a stray quote"),
        ("x,price\na,0.5\nb,0.7\nTotal,9\n", "row 4 is called a total"),
        ("x,price\na,b\nx,price\nc,d\n", "row 3 is a second heading"),
        ("x,price\nResponse,Response\n" + "a,b\nc,d\n" * 9, "row 2 is a second heading"),
        ("x,sorted by,cost\n1,price,2\n3,size,4\n", "it has no column price"),
        (b"PK\x03\x04\x00\x00\x08\x00\xff\x00\x81", "save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(content, cause):
    with pytest.raises(fl_lightning.InputError, match=cause):
        federation(content)


@pytest.mark.parametrize(
    ("settings", "x", "classes"),
    [
        (
            {"data.missing": []},
            {"mean": -498.5, "std": 500.5, "has_gaps": False},
            ("EU", "NA", "US"),
        ),
        ({"data.missing": ["NA", -999]}, {"mean": 2, "std": 1, "has_gaps": True}, ("EU", "US")),
        ({"data.missing": [], "data.categorical": "x"}, {"categories": ["-999", "02"]}, None),
    ],
)
def test_settings_settle_what_is_in_doubt(settings, x, classes):
    rows = [f"n{n},{('02', '-999')[n % 2]},{('NA', 'EU', 'US')[n % 3]}\n" for n in range(30)]
    for split in ("train", "test"):
        Path(f"{split}.csv").write_text("name,x,price\n" + "".join(rows))
    task = federation(None, settings | {"data.root": ".", "data.ignore": "name"}).task
    (column,) = task.columns
    if classes:
        assert (column, task.classes) == ({"name": "x", **x}, classes)
    else:
        assert sorted(column["categories"]) == x["categories"]


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("cp932", "北海道 愛知"), ("cp1251", "да нет"), ("gbk", "女 男"), ("euc_kr", "부산 서울")],
)
def test_another_script_is_refused_until_its_encoding_is_given(encoding, words):
    content = "x,price\n" + "".join(f"{n},{words.split()[n % 2]}\n" for n in range(10))
    with pytest.raises(fl_lightning.InputError, match=r"give data\.encoding"):
        federation(content.encode(encoding))
    for saved in (encoding, "utf-8"):
        task = federation(content.encode(saved), {"data.encoding": encoding}).task
        assert task.classes == tuple(words.split())


@pytest.mark.parametrize("words", ["hiver été", "façade £5", "größe µg", "€ €€"])
def test_western_text_needs_no_encoding(words):
    content = "x,price\n" + "".join(f"{n},{words.split()[n % 2]}\n" for n in range(10))
    assert federation(content.encode("cp1252")).task.classes == tuple(words.split())


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("cp1250", "Gdańsk Wrocław"), ("cp1254", "evet hayır"), ("cp1252", "ação não")],
)
def test_letters_that_code_pages_disagree_on_need_the_encoding_where_spelling_matters(
    encoding, words
):
    rows = "".join(f"{n},{words.split()[n % 2]}\n" for n in range(10))
    with pytest.raises(fl_lightning.InputError, match=r"price has .* give data\.encoding=cp1252"):
        federation(f"x,price\n{rows}".encode(encoding))
    assert federation(None, {"data.encoding": encoding}).task.classes == tuple(words.split())
    as_inputs = (federation(f"price,x\n{rows}".encode(each)) for each in (encoding, "utf-8"))
    assert len({data.fingerprint() for data in as_inputs}) == 1


@pytest.mark.parametrize("other", ["train.tsv", "train.csv.gz", "train-00000-of-00001.csv"])
def test_two_files_for_one_split_are_refused(other):
    Path("d").mkdir()
    for name in ("train.csv", other):
        houses().to_csv(f"d/{name}", index=False)
    with pytest.raises(fl_lightning.InputError, match=r"it has both train.* and train"):
        federation(None, {"data.root": "d"})


def test_a_column_without_a_heading_could_be_the_first_or_the_last():
    with pytest.raises(fl_lightning.InputError, match="name each column, also one of row names"):
        federation(houses().to_csv(sep="\t", index_label=False))


def test_a_json_list_is_read_as_its_lines_are():
    table, job = houses().drop(columns="sold"), {"data.name": "jsonl"}
    lines = federation(table.to_json(orient="records", lines=True), job)
    whole = federation(table.to_json(orient="records", indent=2), job)
    assert whole.fingerprint() == lines.fingerprint()
    with pytest.raises(fl_lightning.InputError, match="line 3 is not JSON"):
        federation('[\n{"price": 1},\n]', job)
    with pytest.raises(fl_lightning.InputError, match="row 2 is not a JSON object"):
        federation('[{"price": 1}, 2]', job)


def test_every_category_that_recurs_has_an_input_and_a_constant_is_zero():
    table = pd.DataFrame(
        {"shop": [f"s{n % 150}" for n in range(1500)], "rate": 1 / 3, "price": 0.1}
    )
    data = federation(table.to_csv(index=False))
    assert data.task.shape == (151,)
    assert data.train.inputs[:, :150].sum(1).eq(1).all()
    assert data.train.inputs[:, 150].abs().max() < 1e-9
    assert data.task.target_std == (1.0,)


def test_quotes_in_a_plain_tsv_file_are_text():
    data = federation("x\tprice\n" + '"a\t0.5\nb "c\t0.7\n' * 10)
    assert sorted(data.task.columns[0]["categories"]) == ['"a', 'b "c']
    assert len(data.train) == 16


@pytest.mark.parametrize(
    ("files", "settings", "sizes"),
    [
        ({"test": 10, "val": 7}, {}, {"test": 10, "validation": 7}),
        ({"test": 10, "dev": 7}, {}, {"test": 10, "validation": 7}),
        ({"test": 10, "val": 7}, {"data.validation": 0}, {"test": 10}),
        ({"test": 10, "val": 7}, {"data.validation": 0.1}, {"test": 10, "validation": 6}),
        ({"valid": 7}, {}, {"test": 7}),
        ({"test": None, "val": 7}, {}, {"test": 7}),
        ({"test": None}, {}, {"test": 12}),
    ],
)
def test_which_file_is_for_which_split(files, settings, sizes):
    for name, count in (files | {"train": 60}).items():
        table = houses(count) if count else houses().drop(columns="price")
        table.to_csv(f"{name}.csv", index=False)
    held_out = federation(None, settings | {"data.root": "."}).held_out
    assert {split: len(examples) for split, examples in held_out.items()} == sizes


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        ("x,price\n1,low\n2,high\n", "name their classes differently"),
        ("x,price\n1,cheap.\n2,dear.\n", "both cheap and cheap."),
        ("x,cost\n1,cheap\n2,dear\n", "only its first training table has the column price"),
    ],
)
def test_a_test_file_that_does_not_match_is_refused(test, cause):
    Path("train.csv").write_text("x,price\n" + "1,cheap\n2,dear\n" * 5)
    Path("test.csv").write_text(test)
    with pytest.raises(fl_lightning.InputError, match=cause):
        federation(None, {"data.root": "."})


def test_a_stored_run_reads_its_table_as_it_did_whatever_a_new_run_would_ask():
    table = houses().assign(owner=[f"n{n}" for n in range(60)], price=["a", "b", "NA"] * 20)
    first = federation(table.to_csv(index=False), {"data.ignore": "owner", "data.missing": "NA"})
    again = load_federation(read_config("digits", BASE | JOB), recorded=first.task.to_dict())
    assert again.fingerprint() == first.fingerprint()


def test_two_sheets_of_examples_are_refused():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"about": ["Sales"]}).to_excel(book, sheet_name="Notes")
        for year in ("2023", "2024"):
            houses(5).to_excel(book, sheet_name=year)
    with pytest.raises(fl_lightning.InputError, match="the sheets 2023, 2024 each hold a table"):
        federation(None, {"data.name": "xlsx", "data.root": "t.xlsx"})


@pytest.mark.parametrize("root", ["t.csv", "t.gz", "empty", "absent"])
@pytest.mark.parametrize("name", ["jsonl", "parquet", "xlsx"])
def test_a_file_of_another_format_is_refused(name, root):
    houses().to_csv("t.csv")
    Path("t.gz").write_bytes(gzip.compress(b"{}" * 99)[:-9])
    Path("empty").touch()
    with pytest.raises(fl_lightning.InputError, match=f"data.root.*{root}"):
        federation(None, {"data.name": name, "data.root": root})


def test_a_dry_run_shows_each_file_and_column(capsys):
    table = houses().assign(id=range(60), owner="me", note="a word", blank=None)
    for name, rows in {"train": table[:40], "test": table[40:55], "val": table[55:]}.items():
        rows.to_csv(f"{name}.csv", index=False)
    job = {"data.root": ".", "data.ignore": "owner", "data.text": "note"}
    print_job(read_config("digits", BASE | JOB | job))
    printed = capsys.readouterr().out
    assert tomllib.loads(printed)["data"]["ignore"] == ["owner"]
    for line in (
        "train.csv 40 rows: train",
        "val.csv 5 rows: validation",
        f"area numbers of mean {table.area[:40].mean():.6g}",
        "town 3 categories",
        "price a target # id an id, so no input # owner ignored # note free text",
        "blank empty",
    ):
        assert line in " ".join(printed.split())


def test_a_table_that_cannot_fit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10_000)
    with pytest.raises(fl_lightning.InputError, match=r"the table in .*t\.csv"):
        federation(b"\xff" * 2000)

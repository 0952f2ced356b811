"""The commands. Each checks its input before it imports torch."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import fl_lightning
from fl_lightning.api import resume_observed
from fl_lightning.cli.exits import run_command
from fl_lightning.cli.report import report
from fl_lightning.cli.sites import join, serve
from fl_lightning.cli.sweep import sweep
from fl_lightning.errors import InputError
from fl_lightning.machine import lasting_objects
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import BEST, MODEL
from fl_lightning.settings.data import DATASETS
from fl_lightning.settings.files import shipped_configs, shipped_sweeps
from fl_lightning.settings.methods import METHODS, Method
from fl_lightning.settings.model import MODELS
from fl_lightning.settings.pipeline import CODECS, OPTIMIZERS, Part
from fl_lightning.settings.reader import DEFAULT_CONFIG, parse_overrides, read_new_config
from fl_lightning.settings.tasks import SHARES
from fl_lightning.training.progress import TENSORBOARD, Loggers, print_result, say, show_progress
from fl_lightning.training.reopening import reopen_config

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


Folder = Annotated[Path, typer.Argument(metavar="DIR", hidden=True)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", hidden=True)]
Tensorboard = Annotated[
    bool, typer.Option("--tensorboard", help="Also log each round to DIR/tensorboard.")
]


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Communication-efficient federated learning, with every byte packed and measured."""
    if version:
        say(f"fl-lightning {fl_lightning.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        say(context.get_help())


@app.command()
def run(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", hidden=True)
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The run folder. By default a new one under runs/."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Fetch the data, print the job and its clients, and stop."),
    ] = False,
    tensorboard: Tensorboard = False,
) -> None:
    """Train one job.

    CONFIG is a TOML file or the name of a shipped config (by default, digits). Each KEY=VALUE
    overrides one of its settings:

    \b
      fl-lightning run digits method.name=fedavg train.rounds=5
    """
    words = list(words or [])
    names_config = bool(words) and ("=" not in words[0] or words[0].endswith(".toml"))
    source = words.pop(0) if names_config else DEFAULT_CONFIG
    config = read_new_config(source, parse_overrides(words))
    folder = RunFolder.vacant(out, Path(source).stem, config)
    loggers = Loggers([TENSORBOARD] if tensorboard else [])
    if dry_run:
        from fl_lightning.cli.dry_run import print_job

        print_job(config)
        return

    with show_progress() as observer:
        with lasting_objects():
            from fl_lightning.training.runner import train

        result = train(config, folder, observer, loggers=loggers)
    print_result(result)


@app.command()
def resume(path: Folder, words: Overrides = None, tensorboard: Tensorboard = False) -> None:
    """Go on with a stopped run, to the same result.

    engine.*, data.root, train.round_timeout and train.min_replies may be overridden.
    train.rounds gives the run a new end, from the rounds already done upwards, unless a
    schedule depends on it, and train.patience may be raised. A damaged model, summary or metrics
    file is restored.
    """
    loggers = Loggers([TENSORBOARD] if tensorboard else [])
    with show_progress() as observer:
        result = resume_observed(path, parse_overrides(words or []), observer, loggers)
    print_result(result)


app.command()(serve)
app.command()(join)
app.command()(sweep)
app.command()(report)


@app.command()
def evaluate(
    path: Folder,
    words: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a finished run's model.

    Prints its test metrics, sparsity and Lipschitz constant. data.root and engine.* may be
    overridden, for a run that was trained on another machine.
    """
    folder = _finished(path)
    config = reopen_config(folder, parse_overrides(words or []), may_extend=False)

    from fl_lightning.training.evaluation import evaluate

    measures = evaluate(folder, config)
    if as_json:
        say(json.dumps(measures))
        return
    width = max(map(len, measures)) + 1
    for name, value in measures.items():
        is_share = name.removeprefix("worst_").startswith((*SHARES, "sparsity"))
        say(f"{name:{width}}", "-" if value is None else f"{value:{'.2%' if is_share else '.4g'}}")


@app.command()
def export(
    path: Folder,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder to write to.")],
    words: Overrides = None,
    best: Annotated[
        bool, typer.Option("--best", help="Take the round with the best validation score.")
    ] = False,
    client: Annotated[
        int | None, typer.Option(metavar="K", help="With model.local: whose model to write.")
    ] = None,
) -> None:
    """Write a finished run's model in the form that its own library loads.

    A Hugging Face model is saved with its tokenizer, for from_pretrained, and LoRA's adapters for
    PeftModel.from_pretrained. Any other model is a state dict. model.name or model.checkpoint may
    be given, if the model's code or folder has moved.
    """
    folder, out = _finished(path), out.expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; give another --out")

    weights = folder.checked_model(BEST if best else MODEL).name

    from fl_lightning.training.export import export_model

    loading = export_model(folder, out, parse_overrides(words or []), weights, client)
    say(f"wrote {out}; load it with\n{loading}")


def _finished(path: Path) -> RunFolder:
    folder = RunFolder.existing(path)
    folder.checked_record()
    return folder


@app.command("list")
def list_() -> None:
    """Show the shipped configs, sweeps, methods, data sets and models."""
    _print_table("Configs (fl-lightning run NAME)", _titles(shipped_configs()))
    _print_table("Sweeps (fl-lightning sweep NAME)", _titles(shipped_sweeps()))
    _print_table("Methods (method.name)", {name: _describe(row) for name, row in METHODS.items()})
    _print_table("Codecs (uplink.codec, downlink.codec)", _descriptions(CODECS))
    _print_table("Server optimizers (server.optimizer)", _descriptions(OPTIMIZERS))
    say(f"Data sets (data.name)\n  {', '.join(DATASETS)}\n")
    say(f"Models (model.name)\n  {', '.join(MODELS)}\n")
    say("A method, codec, data set or model may be your own, as file.py:object or module:object.")


def _titles(files: Mapping[str, Path]) -> dict[str, str]:
    return {
        name: path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        for name, path in files.items()
    }


def _descriptions(parts: Mapping[str, Part]) -> dict[str, str]:
    return {name: part.description for name, part in parts.items()}


def _describe(row: Method) -> str:
    defaults = " ".join(
        f"{key}={json.dumps(field.default, separators=(',', ':')).strip(chr(34))}"
        for key, field in row.settings.model_fields.items()
        if key != "name"
    )
    return f"{row.description}\n{defaults}".strip()


def _print_table(title: str, rows: Mapping[str, str]) -> None:
    say(title)
    width = max(map(len, rows))
    for name, text in rows.items():
        say(f"  {name:{width}}  " + text.replace("\n", "\n" + " " * (width + 4)))
    say()


def main() -> None:
    run_command(app, "fl-lightning")

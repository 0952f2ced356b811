"""`serve` and `join`. Each checks its input before it imports torch."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import click
import typer

from fl_lightning.errors import InputError, RunError, ShareableError
from fl_lightning.runs.folder import RunFolder
from fl_lightning.runs.layout import MODEL, checkpoint_paths
from fl_lightning.settings.config import Config
from fl_lightning.settings.entries import flatten
from fl_lightning.settings.no_effect import ON_SITES, warn_of_no_effect
from fl_lightning.settings.reader import parse_overrides, read_config
from fl_lightning.training.progress import plain, print_result, say
from fl_lightning.training.reopening import reopen_config
from fl_lightning.training.signals import sigterm_as_interrupt

if TYPE_CHECKING:
    from fl_lightning.flower.sites.site import StateFolder

Words = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", hidden=True)]


def serve(
    source: Annotated[str, typer.Argument(metavar="CONFIG", hidden=True)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run folder.")],
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the sites call.")],
    words: Words = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, if not on --address.")
    ] = None,
) -> None:
    """Be the server of real sites, or go on with the run in DIR.

    Writes an invitation for each of data.clients sites into DIR/invitations. The server needs no
    data.
    """
    from fl_lightning.flower.sites import invitations

    config = read_config(source, parse_overrides(words or []), is_new=True)
    config.privacy.require_installed()
    warn_of_no_effect([config], ON_SITES)
    invitations.split_address(address)
    folder = RunFolder(out.expanduser())
    if not folder.is_served:
        folder = RunFolder.vacant(out, "", config)
    with invitations.listen(listen or address) as listener, _locked(folder.path):
        keys = invitations.invite(folder.path, config.data.clients, address)
        # Until a round is done, the settings may change and the invitations still hold.
        folder.is_new = not (checkpoint_paths(folder.path) or folder.read_summary().get("rounds"))
        say(f"serving on {address}; the invitations are in {folder.path / invitations.INVITATIONS}")

        from fl_lightning.flower.sites import server
        from fl_lightning.flower.sites.contacts import Sites
        from fl_lightning.flower.sites.flower_private import SuperLink
        from fl_lightning.training.runner import computing

        if folder.is_new:
            folder.restart(config)
        else:
            agreement = server.read_agreement(folder.path)
            _require_same_run(folder, server.with_agreed_batch_size(config, agreement))
        link = SuperLink(listener, folder.path / invitations.IDENTITY, keys)
        with closing(link), computing(config):
            result = server.run_server(config, folder, Sites(link, len(keys)))
    print_result(result)


def _require_same_run(folder: RunFolder, config: Config) -> None:
    settings = flatten(config.to_dict())
    del settings["format"]
    reopen_config(folder, settings, may_extend=True)


def join(
    path: Annotated[Path, typer.Argument(metavar="INVITATION", hidden=True)],
    state: Annotated[
        Path, typer.Option(metavar="DIR", help="Where this site keeps its state and its model.")
    ],
    words: Words = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="This site's data.root.")
    ] = None,
    accept_code: Annotated[
        str, typer.Option(metavar="HASH", help="Agree to run the job's Python that has this hash.")
    ] = "",
    address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The server, if not as invited.")
    ] = None,
) -> None:
    """Be a site of the server that wrote INVITATION, until its job ends.

    engine.device, engine.threads and model.checkpoint may be given for this machine.
    """
    from fl_lightning.flower.sites.invitations import Invitation, split_address
    from fl_lightning.flower.sites.jobs import require_sites_own

    invitation, overrides = Invitation.read(path), parse_overrides(words or [])
    invitation = replace(invitation, address=address or invitation.address)
    split_address(invitation.address)
    require_sites_own(overrides)
    overrides |= {"data.root": str(data)} if data else {}
    with _locked(state := state.expanduser(), mode=0o700):
        from fl_lightning.flower.sites.site import Site, StateFolder, run_site

        folder = StateFolder(state, invitation)

        def consent(what: str, digest: str) -> None:
            require_consent(folder, what, digest, accept_code)

        run_site(invitation, Site(invitation, folder, overrides, consent), folder)
    say(f"the job has ended; this site's model is {state / MODEL}")


def require_consent(state: "StateFolder", what: str, digest: str, accepted: str) -> None:
    if digest not in (accepted, state.notes.get("code")):
        notice = f"the job runs Python that is not fl-lightning's: {what}"
        is_asked = sys.stdin and sys.stdin.isatty() and not accepted
        if not (is_asked and click.confirm(plain(f"{notice}\nHave you read it, and may it run?"))):
            raise ShareableError(
                "its operator has not agreed to the job's code",
                f"{notice}. Read it, and to agree add --accept-code {digest}",
            )
    state.note(code=digest)


@contextmanager
def _locked(path: Path, mode: int = 0o777) -> Iterator[None]:
    try:
        path.mkdir(mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}") from None
    try:
        with RunFolder(path).locked(), sigterm_as_interrupt():
            yield
    except OSError as error:
        raise RunError(f"{error}; when that is mended, the same command goes on") from error

"""The commands that maintain the ledger: `export`, `key`, `prune` and `erase`."""

import sys
from typing import Annotated

import typer

from guards import fast_json
from proxy.cli.options import AsJson, StoreOptions


def export_records(
    content: Annotated[bool, typer.Option("--content", help="Include plans and results, unencrypted.")] = False,
    *,
    options: StoreOptions,
) -> None:
    """Print every record as JSON Lines."""
    from ledger.maintenance.export import export_lines

    with options.open_snapshot() as (session, keys):
        sys.stdout.writelines(f"{line}\n" for line in export_lines(session, keys, content))


def print_public_keys(
    rotate: Annotated[bool, typer.Option("--rotate", help="Create a new signing key first.")] = False,
    *,
    options: StoreOptions,
) -> None:
    """Print the public key as PEM, followed by any earlier ones."""
    from ledger.maintenance.rotation import list_signers
    from proxy.state.stores import read_store, require_secret, require_store

    settings = options.load_settings()
    require_secret(settings)
    if rotate:
        from proxy.server.maintenance import rotate_key

        require_store(settings)
        rotate_key(settings)
        typer.echo("Give these keys to your auditors. Each proxy signs with the new one from its next start.", err=True)
    with read_store(settings) as (session, keys):
        print(*(signer.export_public_pem() for signer in list_signers(session, keys)), sep="", end="")


def prune_content(
    days: Annotated[float | None, typer.Option("--retention-days", help="Overrides `retention_days`.")] = None,
    *,
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Delete the plans and results of inactive conversations. Records are kept."""
    from proxy.server import maintenance

    count = maintenance.prune(options.load_existing_settings(retention_days=days))
    print(fast_json.dumps({"conversations": count}).decode() if as_json else f"Conversations pruned: {count:,}")


def erase_content(
    conversation: Annotated[str, typer.Argument(help="The full conversation id.")],
    options: StoreOptions,
    as_json: AsJson = False,
) -> None:
    """Delete one conversation's plans and results now. Records are kept."""
    from proxy.server import maintenance

    count = maintenance.erase(options.load_existing_settings(), conversation)
    print(fast_json.dumps({"contents": count}).decode() if as_json else f"Plans and results erased: {count:,}")

"""The `raysim` command. Exit status: 0 done, 2 bad config or data, 1 anything else."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

import raysim
from raysim.cli.arguments import AddressOption, ConfigArgument, OutOption, OverridesArgument, OverwriteOption
from raysim.errors import ConfigError, RaysimError

if TYPE_CHECKING:
    from pathlib import Path

app = typer.Typer(
    help="A fast, bit-for-bit repeatable federated-learning simulator on Ray.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"raysim {raysim.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    out: OutOption = None,
    address: AddressOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Train a model."""
    from raysim.runs.directory import default_out

    folder = out or default_out(config)
    with _resumable(folder):
        _summarize(raysim.run(config, overrides, out=folder, address=address, overwrite=overwrite))


@app.command()
def resume(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The directory of a run.")],
    overrides: OverridesArgument = None,
    address: AddressOption = None,
) -> None:
    """Continue from the last checkpoint. rounds=N extends a run."""
    with _resumable(folder):
        _summarize(raysim.resume(folder, overrides, address=address))


@app.command()
def partition(
    config: ConfigArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="Where clients.csv and partition.png go.")],
    overrides: OverridesArgument = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a table and a figure of the clients, without training."""
    summary = raysim.partition(config, overrides, out=out, overwrite=overwrite)
    from raysim.reporting.partition_figure import describe_partition

    print(f"{describe_partition(summary)}\nWrote clients.csv and partition.png in {out}")


@app.command()
def presets() -> None:
    """List the configs that come with raysim."""
    from raysim.config.presets import preset_files, summary

    files = preset_files()
    width = max(map(len, files))
    for name in sorted(files, key=lambda name: "/" in name):
        print(f"{name:<{width}}  {summary(files[name])}")


def _summarize(finished: "raysim.Run") -> None:
    from raysim.reporting.progress import headline

    final = finished.final
    print(f"Final, round {final['round']}: {headline(final)}\nReport: {finished.directory.report}")


@contextmanager
def _resumable(folder: "str | Path") -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        from raysim.runs.directory import RunDirectory

        has_begun = RunDirectory(folder).record_file.exists()
        hint = f" Continue with: raysim resume {shlex.quote(str(folder))}" if has_begun else ""
        raise RaysimError(f"Interrupted.{hint}") from None


def main() -> None:
    # A shell starts background commands with Ctrl-C ignored; `kill -INT` should still stop a run cleanly.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        app(prog_name="raysim")
    except (RaysimError, OSError) as error:
        print(f"raysim: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)

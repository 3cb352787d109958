"""The arguments that several commands share."""

from typing import Annotated

import typer

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override, such as client.lr=0.1."),
]
OutOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="A folder, s3:// or gs://. By default a new folder in runs/.")
]
AddressOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="A Ray cluster to join. By default a local one is started."),
]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the results that are in --out.")]

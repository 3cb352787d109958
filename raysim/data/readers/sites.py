"""`data.client: file`: each table of a folder is one client's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from raysim.storage.arrays import as_text
from raysim.storage.formats import plain_name
from raysim.storage.split_names import Role
from raysim.storage.tables import Part, Source

FILE = "file"


def by_file(source: Source, roles: Mapping[Path, Role]) -> Source:
    """Give each table a column with its site. A held-out file whose name gives only its split belongs to no client."""
    sites = _site_names(roles)
    # North_test.csv belongs to north_train.csv.
    training_sites = {sites[part.files[0]] for part in source.splits["train"]}
    spellings = {site.casefold(): site for site in sorted(training_sites)}

    def named(part: Part, split: str) -> Part:
        site = sites[part.files[0]]
        if split == "train":
            site = site or plain_name(part.files[0])
        elif site not in training_sites:
            site = spellings.get(site.casefold(), site)
        return _with_client(part, as_text(site)) if site else part

    return replace(source, splits={split: [named(part, split) for part in own] for split, own in source.splits.items()})


def _site_names(roles: Mapping[Path, Role]) -> dict[Path, str]:
    """Return them without a last part that all share, as in north/data.csv and south/data.csv."""
    sites = {file: role.site for file, role in roles.items()}
    last_parts = {site.rpartition("/")[2] for site in sites.values()}
    if len(last_parts) == 1 and all("/" in site for site in sites.values()):
        return {file: site.rpartition("/")[0] for file, site in sites.items()}
    return sites


def _with_client(part: Part, name: str) -> Part:
    def batches(columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        for batch in part.batches([column for column in columns if column != FILE] or part.schema.names[:1]):
            yield batch.append_column(FILE, pa.repeat(name, len(batch)))

    def schema() -> pa.Schema:
        return part.schema.append(pa.field(FILE, pa.string()))

    return replace(part, batches=batches, digest=lambda: part.digest() + name, read_schema=schema)

"""The figures and the tables of claims in docs/results.md. The prose around them is left as it is."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from reproduction import challenges, where_to_begin
from reproduction.tables import DOCS, FOLDER, file_of
from reproduction.verdicts import UNCLEAR, Claim

PAGE = DOCS / "results.md"
PAPERS = {"where_to_begin": where_to_begin, "challenges": challenges}
FIGURES = {
    "where_to_begin": {
        "starts": "Final accuracy of each method from each start",
        "diagnostics": "FedAdam's diagnostics on CIFAR-10",
    },
    "challenges": {"challenges": "Final accuracy of each method on each partition"},
}


def page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    for name in PAPERS:
        begin, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        before, _, after = re.split(f"{begin}|{end}", text)
        text = "\n\n".join([before + begin, *_blocks(name), end + after])
    return text


def _blocks(paper: str) -> Iterator[str]:
    for name, description in FIGURES[paper].items():
        if (FOLDER / f"{name}.png").exists():
            yield f"![{description}](results/{name}.png)"
    claims: list[Claim] = []
    for group in PAPERS[paper].claims():
        with suppress(FileNotFoundError):
            claims += group
    if claims:
        yield _table(claims)
    if missing := [f"`small/{study}`" for study in PAPERS[paper].STUDIES if not file_of(study).exists()]:
        yield f"These studies have not been run, so their claims have no row: {', '.join(missing)}."


def _table(claims: Iterable[Claim]) -> str:
    lines = ["| Claim | The paper | raysim | Verdict | Command, and its table |", "|---|---|---|---|---|"]
    for claim in claims:
        is_study = claim.study != challenges.CLASSES
        command = f"raysim study small/{claim.study}" if is_study else "raysim partition challenges/fedavg"
        verdict = claim.finding.verdict if claim.finding.verdict == UNCLEAR else f"**{claim.finding.verdict}**"
        link = f"[`{command}`](results/{file_of(claim.study).name})"
        lines.append(f"| {claim.statement} | {claim.published} | {claim.finding.text} | {verdict} | {link} |")
    return "\n".join(lines)

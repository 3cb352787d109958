"""The tables of claims in docs/results.md. The prose around them is left as it is."""

import re
from collections.abc import Iterable

from reproduction import challenges, where_to_begin
from reproduction.tables import DOCS, file_of
from reproduction.verdicts import UNCLEAR, Claim

PAGE = DOCS / "results.md"
PAPERS = {"where_to_begin": where_to_begin, "challenges": challenges}


def page() -> str:
    text = PAGE.read_text(encoding="utf-8")
    for name, paper in PAPERS.items():
        begin, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        before, _, after = re.split(f"{begin}|{end}", text)
        text = f"{before}{begin}\n\n{_table(paper.claims())}\n\n{end}{after}"
    return text


def _table(claims: Iterable[Claim]) -> str:
    lines = ["| Claim | The paper | raysim | Verdict | Command, and its table |", "|---|---|---|---|---|"]
    for claim in claims:
        is_study = claim.study != challenges.CLASSES
        command = f"raysim study small/{claim.study}" if is_study else "raysim partition challenges/fedavg"
        verdict = claim.finding.verdict if claim.finding.verdict == UNCLEAR else f"**{claim.finding.verdict}**"
        link = f"[`{command}`](results/{file_of(claim.study).name})"
        lines.append(f"| {claim.statement} | {claim.published} | {claim.finding.text} | {verdict} | {link} |")
    return "\n".join(lines)

"""docs/results.md, and how it gets its verdicts."""

import numpy as np
import pytest

import raysim
from raysim.config.presets import presets_by_command
from reproduction import page, verdicts
from reproduction.verdicts import FAILS, HOLDS, UNCLEAR

STUDIES = [study for paper in page.PAPERS.values() for study in paper.STUDIES]


def test_the_page_follows_from_the_committed_tables():
    assert page.PAGE.read_text(encoding="utf-8") == page.page()


def test_each_study_comes_in_both_sizes():
    names = presets_by_command()["study"]
    assert {name for name in names if "/" in name} == {*STUDIES, *(f"small/{name}" for name in STUDIES)}
    assert all(cell.runs == 3 for name in STUDIES for cell in raysim.plan_study(f"small/{name}"))


@pytest.mark.parametrize(
    ("mean", "above", "within"),
    [(1.7, HOLDS, UNCLEAR), (1.68, UNCLEAR, UNCLEAR), (0, UNCLEAR, HOLDS), (-4, FAILS, FAILS)],
)
def test_a_verdict_takes_a_one_sided_t_bound(mean, above, within):
    # The standard error is 1/√3, and tables give 2.920 for two degrees of freedom: a bound of 1.686.
    values = mean + np.array([-1.0, 0, 1])
    assert (verdicts.above(values), verdicts.within(values, 2)) == (above, within)

import pytest

import raysim
from raysim.config.specs import load_spec
from raysim.config.study_schema import StudySpec


@pytest.mark.parametrize(("given", "seeds"), [(3, [0, 1, 2]), ("3", [0, 1, 2]), ([7, 8], [7, 8])])
def test_seeds_are_a_count_or_a_list(given, seeds):
    assert load_spec(StudySpec, {"base": "quickstart", "seeds": given}).seeds == seeds


@pytest.mark.parametrize("given", [100_000_000, 0, "many", 2.5])
def test_a_wrong_count_of_seeds_is_told_the_range(given):
    with pytest.raises(raysim.ConfigError, match="seeds: should be a number of seeds from 1 to 1,000, or a list"):
        load_spec(StudySpec, {"base": "quickstart", "seeds": given})

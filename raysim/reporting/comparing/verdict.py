"""What a comparison's page opens with: the setup in a sentence, and who is ahead."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from raysim.core.addresses import mask_secrets
from raysim.reporting.comparing.comparison import Comparison
from raysim.reporting.comparing.differences import (
    LEVEL,
    MOST_SEEDS,
    Difference,
    count_seeds_to_decide,
    paired_differences,
)
from raysim.reporting.comparing.entries import Entry
from raysim.reporting.pages import counted, is_share, number

_MOST_NAMED = 6
_PARTITIONS = {
    "iid": "IID",
    "dirichlet": "Dirichlet with α = {alpha:g}",
    "shards": "{shards_per_client} shards each",
    "unbalanced_shards": "unbalanced shards",
    "quantity": "of unequal sizes",
    "classes": "{classes_per_client} classes each",
    "natural": "the data's own",
    "file": "as a file assigns them",
}


def describe_setup(comparison: Comparison) -> str:
    """Name the data, the model, the partition, the rounds and the seeds. Where cells differ, name each value."""
    seed_counts = sorted({len(entry.cell.seeds) for entry in comparison.entries})
    seeds = _listed([*map(str, seed_counts[:-1]), counted(seed_counts[-1], "seed")], "or")
    runs = [entry.first_run for entry in comparison.entries if entry.first_run]
    configs = [run.settings for run in runs]
    if not configs:
        return f"The comparison has {counted(len(comparison.entries), 'cell')} of {seeds}. No run has begun."
    data = _listed((_short_name(config["data"]["source"]) for config in configs), "or")
    models = _listed((_short_name(config["model"]["name"]) for config in configs if "name" in config["model"]), "or")
    partitions = [config["partition"] for config in configs if config.get("partition")]
    split = "pooled"
    if partitions:
        federated = [run for run, config in zip(runs, configs, strict=True) if config.get("partition")]
        clients = _listed((number(run.partition["clients"]) for run in federated), "or")
        split = f"split among {clients} clients ({_listed(map(_describe_partition, partitions), 'or')})"
    rounds = _listed((number(config["rounds"]) for config in configs), "or")
    stops_early = any(run.record.get("stopped") for run in runs)
    length = f"{'up to ' if stops_early else ''}{rounds} round{'' if rounds == '1' else 's'}"
    return f"The model {models or 'of the method'} trains on {data}, {split}, for {length}, with {seeds}."


def _describe_partition(partition: dict[str, Any]) -> str:
    return _PARTITIONS.get(partition["kind"], partition["kind"]).format(**partition)


def _short_name(place: str) -> str:
    return PurePath(place).name if PurePath(place).is_absolute() else mask_secrets(place).removeprefix("python:")


def state_verdict(comparison: Comparison) -> list[str]:
    """Return a paragraph for each panel."""
    differences = paired_differences(comparison)
    open_tests = sum(each.p is not None and each.p >= LEVEL for each in differences)
    paragraphs = []
    for name, panel in comparison.panels.items():
        own = [difference for difference in differences if difference.entry in panel]
        if any(comparison.scores[entry] for entry in panel):
            sentences = [*_describe_leader(comparison, panel), *_describe_tests(comparison, own, open_tests)]
            paragraphs.append(" ".join([f"{name}.", *sentences] if name else sentences))
    return [paragraph for paragraph in paragraphs if paragraph] or ["No run has finished, so there is no verdict."]


def _describe_leader(comparison: Comparison, panel: list[Entry]) -> Iterator[str]:
    leaders = comparison.best_of(panel) if len(panel) > 1 else panel
    if leaders:
        whose = "personal " if all(entry in comparison.personal for entry in leaders) else ""
        score = f"{whose}{comparison.score_name}"
        value = number(comparison.mean_score(leaders[0]), comparison.metric)
        names = _listed(map(comparison.method_of, leaders))
        if len(panel) == 1:
            yield f"The mean {score} is {value}."
        else:
            extreme = "highest" if comparison.sign > 0 else "lowest"
            among = ""
            if not all(map(comparison.has_every_score, panel)):
                among = "Of the methods with all their seeds, "
            elif any(entry in comparison.unranked for entry in panel):
                among = "Of the ranked methods, "
            yield f"{among}{names} {'has' if len(leaders) == 1 else 'share'} the {extreme} mean {score}, {value}."
    if unranked := [comparison.method_of(entry) for entry in panel if entry in comparison.unranked]:
        yield f"Not ranked, since scored on different test rows or on other data: {_listed(unranked)}."
    if partial := [f"{comparison.method_of(entry)} ({entry.status})" for entry in panel if not entry.is_whole]:
        yield f"Not all seeds have finished for {_listed(partial)}."


def _describe_tests(comparison: Comparison, differences: list[Difference], open_tests: int) -> Iterator[str]:
    baseline = comparison.baseline
    groups: dict[str, list[Difference]] = {}
    for difference in differences:
        groups.setdefault(_judge(comparison, difference), []).append(difference)

    def names(outcome: str) -> str:
        return _listed(comparison.method_of(difference.entry) for difference in groups[outcome])

    for outcome in ("ahead of", "behind"):
        if outcome in groups:
            ordered = sorted(groups[outcome], key=lambda difference: -abs(difference.mean or 0))
            margins = _listed(f"{comparison.method_of(each.entry)} ({_margin(comparison, each)})" for each in ordered)
            yield f"{margins} {'is' if len(ordered) == 1 else 'are'} {outcome} {baseline}."
    if "open" in groups:
        yield f"{names('open')} cannot be told apart from {baseline}."
        yield _describe_seeds_needed(comparison, groups["open"], open_tests)
    if "equal" in groups:
        yield f"{names('equal')} scored exactly as {baseline} did on every seed."
    if "biased" in groups:
        yield f"There is no verdict between {baseline} and {names('biased')}: the better one has runs that broke down."
    if "one seed" in groups:
        yield f"One shared seed cannot tell {names('one seed')} from {baseline}. A test needs two, and better five."
    if "no seeds" in groups:
        yield f"No finished seed is shared by {baseline} and {names('no seeds')}."
    if "other rows" in groups and not all(each.entry in comparison.unranked for each in groups["other rows"]):
        yield f"{baseline} has other test rows than {names('other rows')}, so there is no test against it."


def _judge(comparison: Comparison, difference: Difference) -> str:
    if not difference.has_same_rows:
        return "other rows"
    if difference.p is None or difference.mean is None:
        return "one seed" if difference.values else "no seeds"
    if not any(difference.values):
        return "equal"
    if difference.p >= LEVEL:
        return "open"
    is_ahead = comparison.sign * difference.mean > 0
    # Leaving out the runs that diverged flatters a method.
    if (difference.entry if is_ahead else difference.baseline).has_broken_runs:
        return "biased"
    return "ahead of" if is_ahead else "behind"


def _margin(comparison: Comparison, difference: Difference) -> str:
    size = abs(difference.mean or 0)
    return f"by {100 * size:.2f} points" if is_share(comparison.metric) else f"by {size:.3g}"


def _describe_seeds_needed(comparison: Comparison, differences: Sequence[Difference], open_tests: int) -> str:
    needs = {comparison.method_of(each.entry): count_seeds_to_decide(each.values, open_tests) for each in differences}
    ordered = sorted(needs, key=lambda method: needs[method] or MOST_SEEDS + 1)
    amounts = {method: f"about {count}" if count else f"over {MOST_SEEDS}" for method, count in needs.items()}
    if len(ordered) == 1:
        return f"Deciding would take {amounts[ordered[0]]} seeds."
    first, *others = ordered
    parts = [f"{amounts[first]} seeds for {first}", *(f"{amounts[method]} for {method}" for method in others)]
    return f"Deciding would take {_listed(parts)}."


def _listed(names: Iterable[str], conjunction: str = "and") -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > _MOST_NAMED + 1:
        distinct[_MOST_NAMED:] = [f"{len(distinct) - _MOST_NAMED} more"]
    return f"{', '.join(distinct[:-1])} {conjunction} {distinct[-1]}" if len(distinct) > 1 else "".join(distinct)

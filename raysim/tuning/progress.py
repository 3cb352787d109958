"""A search's progress as one table."""

from raysim.reporting.pages import Table, number
from raysim.tuning.search import SearchCampaign


def search_table(search: SearchCampaign) -> Table:
    keys, metric, best = list(search.plan.space), search.scoring.metric, search.best
    rows = []
    for trial in search.trials:
        live = search.live.get(trial.number)
        status = "best" if best and trial.number == best.number else trial.status
        score = number(trial.score, metric) if trial.status in ("complete", "pruned") else ""
        values = [number(trial.parameters.get(key)) for key in keys]
        rows.append([f"{trial.number}", status, *values, str(live.round if live else trial.rounds), score])
    return Table(["trial", "status", *keys, "round", f"{search.scoring.split} {metric}"], rows)

"""A search's or a study's progress as one table."""

from raysim.reporting.pages import Table, number
from raysim.tuning.search import SearchCampaign
from raysim.tuning.study import CellCampaign, StudyCampaign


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


def study_table(study: StudyCampaign) -> Table:
    rows = []
    for cell in study.cells:
        search, trials, score = cell.search, "", ""
        if search:
            trials = f"{sum(trial.status != 'running' for trial in search.trials)}/{search.plan.trials}"
            score = number(search.best.score, search.scoring.metric) if search.best else ""
        finished = sum(news.status == "complete" for news in cell.outcomes.values())
        rows.append([cell.cell.name, _status(cell), trials, score, f"{finished}/{len(cell.seeds)}"])
    return Table(["cell", "status", "trials", "best score", "seeds"], rows)


def _status(cell: CellCampaign) -> str:
    if len(cell.outcomes) == len(cell.seeds):
        return next((news.status for news in cell.outcomes.values() if news.status != "complete"), "finished")
    return "running" if cell.running or cell.outcomes or cell.search else "waiting"

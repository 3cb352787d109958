"""Starting and resuming a search."""

from raysim.config.search_schema import SearchSpec
from raysim.reporting.search_report import write_search_report
from raysim.reporting.tables import LiveTable
from raysim.runs.directory import SearchDirectory
from raysim.runs.searches import Search
from raysim.runs.trials import quiet_optuna
from raysim.tuning.launch import check_data, conducting, give_notices, on_cluster
from raysim.tuning.progress import search_table
from raysim.tuning.same_code import check_same_code, code_digests
from raysim.tuning.search import SearchCampaign, create_search, spec_text
from raysim.tuning.search_plan import SearchPlan


def conduct_search(
    spec: SearchSpec, plan: SearchPlan, directory: SearchDirectory, *, is_new: bool, address: str | None, progress: bool
) -> Search:
    configs = [plan.trial_config(point)[0] for point in plan.probes()]
    fingerprints = check_data(configs, directory, is_new)
    if not is_new and directory.best_file.exists():
        check_same_code(directory, configs)
    give_notices([plan])
    with on_cluster(address, configs, spec.concurrency) as run, quiet_optuna():
        if is_new:
            create_search(directory, plan, spec.concurrency, data_fingerprints=fingerprints)
        with conducting(directory):
            directory.write_settings(spec_text(plan, spec.concurrency))
            directory.update_record(code=code_digests(configs))
            directory.push()
            campaign = SearchCampaign(directory, plan)
            with LiveTable(lambda: search_table(campaign), progress) as table:
                run(campaign, table.refresh)
            campaign.tidy()
            try:
                best = plan.best_config(campaign.conclude())
            finally:
                write_search_report(Search(directory.path))
    return Search(directory.path, best_config=best)

"""Single runs."""

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raysim.config.layers import ConfigLike, Overrides
from raysim.config.loading import load_settled_config
from raysim.config.schema import Config
from raysim.config.tasks import find_task_traits
from raysim.core.errors import DivergedError
from raysim.core.outages import waiting_out_outages
from raysim.engine.launch.sessions import open_backend, start_cluster_early
from raysim.reporting.progress import RoundProgress, showing_notices
from raysim.results.run import Run
from raysim.runs.directory import RunDirectory, make_default_out
from raysim.runs.recorded_directory import PathLike

if TYPE_CHECKING:
    from raysim.data.clients.summary import PartitionSummary
    from raysim.engine.launch.driver import Driver

log = logging.getLogger("raysim")

Callback = Callable[[dict[str, Any]], object]


def run(
    config: ConfigLike,
    overrides: Overrides = None,
    *,
    out: PathLike | None = None,
    address: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    report: bool = True,
    callback: Callback | None = None,
) -> Run:
    """Train, and return the finished run.

    `config` is a YAML file, a preset's name, a dict or a `Config`. `overrides` maps dotted keys to values,
    or lists ``key=value`` texts. `report=False` skips `report.html`. `callback` gets each round's metrics.
    """
    checked_config = load_settled_config(config, overrides)
    directory = RunDirectory(make_default_out(config) if out is None else out)
    directory.check_available(overwrite)
    with showing_notices(progress), start_cluster_early(checked_config, address):
        from raysim.engine.launch.driver import Driver  # imports PyTorch, while Ray's actors start

        driver = Driver.prepare(directory, checked_config, is_new=True, overwrite=overwrite)
        return _train(driver, address, progress, report, callback)


def resume_run(
    directory: RunDirectory,
    overrides: Overrides,
    address: str | None,
    progress: bool,
    report: bool,
    callback: Callback | None,
) -> Run:
    """Train a stored run on from its last checkpoint, unless it has nothing left to do."""
    from raysim.engine.launch.driver import Driver
    from raysim.engine.launch.resuming import load_config_to_resume

    config = load_config_to_resume(directory, overrides)
    stored = Run(directory.path, config=config)
    if _is_done(stored, config):
        if report and not directory.report.exists():
            _write_report(stored)
        return stored
    with showing_notices(progress):
        return _train(Driver.prepare(directory, config, is_new=False), address, progress, report, callback)


def partition(
    config: ConfigLike, overrides: Overrides = None, *, out: PathLike, overwrite: bool = False
) -> "PartitionSummary":
    """Write a config's partition as tables and a figure, without training."""
    checked_config = load_settled_config(config, overrides)
    from raysim.reporting.partition import write_partition

    return write_partition(checked_config, out, overwrite)


def _is_done(stored: Run, config: Config) -> bool:
    """Tell whether a resume with this config would neither train nor write anything."""
    stored_config = Config(stopping=stored.settings.get("stopping", {}), logging=stored.settings.get("logging", {}))
    if not _has_all_results(stored) or stored_config.logging != config.logging:
        return False
    reason = stored.record.get("stopped")
    if reason and stored_config.stopping == config.stopping:
        log.warning(
            "%s stopped after round %d: %s. To go on, change stopping.", stored.location, stored.final["round"], reason
        )
        return True
    return bool(stored.final.get("round") == config.rounds)


def _has_all_results(stored: Run) -> bool:
    """Tell whether a run has finished, and still has the model and any predictions that it wrote."""
    directory = stored.directory
    if stored.status != "finished" or not directory.fetch_file(directory.model_file).exists():
        return False
    wrote_predictions = stored.record.get("crc32", {}).get(directory.predictions_file.name)
    return not wrote_predictions or directory.fetch_file(directory.predictions_file).exists()


def _train(driver: "Driver", address: str | None, progress: bool, report: bool, callback: Callback | None) -> Run:
    """Take the driver through all its rounds, show them, and write the report."""
    main_metric = find_task_traits(driver.config.task).main_metric or "accuracy"
    try:
        with (
            open_backend(driver.config.resources, address) as backend,
            RoundProgress(driver.config.rounds, progress, driver.config.privacy, main_metric) as display,
            contextlib.closing(driver.steps(backend)) as steps,
        ):
            for step in steps:
                display.show(step.round, step.row)
                if callback and step.row:
                    callback(step.row)
    except DivergedError as error:
        if report:
            _write_report(Run(driver.directory.path))
        raise DivergedError(f"{error} Its metrics and last good checkpoint are in {driver.directory.path}.") from None
    with waiting_out_outages():
        finished = Run(driver.directory.path, config=driver.config)
        if report:
            _write_report(finished)
    return finished


def _write_report(stored: Run) -> None:
    from raysim.reporting.run_report import write_run_report

    write_run_report(stored)
    stored.directory.push()

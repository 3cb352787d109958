"""The driver: it checks everything, claims the directory, and leads the coordinator round by round."""

import contextlib
import errno
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from raysim.config.schema import Config
from raysim.data.federated import FederatedData
from raysim.engine import results, resuming
from raysim.engine.backend import Backend
from raysim.engine.coordinator import Step
from raysim.engine.disk import check_disk
from raysim.engine.experiment import Experiment, assemble, prepare_data
from raysim.errors import DivergedError, RaysimError
from raysim.runs import ownership
from raysim.runs.directory import RunDirectory
from raysim.runs.ownership import Generation

log = logging.getLogger("raysim")


@dataclass
class Driver:
    directory: RunDirectory
    data: FederatedData
    experiment: Experiment
    is_new: bool
    overwrite: bool = False

    @classmethod
    def for_new_run(cls, config: Config, directory: RunDirectory, overwrite: bool = False) -> "Driver":
        data = prepare_data(config)
        driver = cls(directory, data, assemble(data), is_new=True, overwrite=overwrite)
        check_disk(driver.experiment, directory)
        return driver

    @classmethod
    def for_stored_run(cls, config: Config, directory: RunDirectory) -> "Driver":
        data = prepare_data(config)
        driver = cls(directory, data, assemble(data), is_new=False)
        resuming.check_same_inputs(directory, driver.experiment, data)
        check_disk(driver.experiment, directory)
        return driver

    @property
    def config(self) -> Config:
        return self.experiment.config

    def steps(self, backend: Backend) -> Generator[Step, None, None]:
        """Run to the end, yielding after each round. Closing this early leaves a run that can be resumed."""
        self.experiment = self.experiment.with_config(backend.resolve(self.config))
        if self.is_new:
            results.create_run(self.directory, self.experiment, self.data, self.overwrite)
        with ownership.driving(self.directory.path), self._recording_the_end():
            generation = Generation.begin(self.directory.path)
            if not self.is_new:
                self.directory.update_record(status="running", error=None)
                self.directory.write_config(self.config)
            with backend.host(self.experiment, self.data) as coordinator:
                step = coordinator.start(generation)
                while True:
                    for notice in step.notices:
                        log.warning(notice)
                    yield step
                    if step.round == self.config.rounds:
                        break
                    step = coordinator.advance()
            results.write_client_results(self.directory, self.data, step.by_client)
            results.write_final_model(self.directory, self.experiment)
            self.directory.report.unlink(missing_ok=True)
            self.directory.update_record(status="finished")

    @contextlib.contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            stopped = not isinstance(error, Exception)
            status = "interrupted" if stopped else "diverged" if isinstance(error, DivergedError) else "failed"
            with contextlib.suppress(OSError):  # the disk may be what failed
                self.directory.update_record(status=status, error=None if stopped else str(error))
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise RaysimError(
                    f"The disk that holds {self.directory.path} is full ({error.strerror}). The last checkpoint "
                    "is whole: free some space, then continue with `raysim resume`."
                ) from None
            raise

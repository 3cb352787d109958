"""The driver: it checks everything, claims the directory, and leads the coordinator round by round."""

import logging
from collections.abc import Generator
from dataclasses import dataclass

from raysim.config.schema import Config
from raysim.data.federated import FederatedData
from raysim.engine import results, resuming
from raysim.engine.backend import Backend
from raysim.engine.coordinator import Step
from raysim.engine.disk import check_disk
from raysim.engine.experiment import Experiment, assemble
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
    overwrite: bool

    @classmethod
    def checked(cls, directory: RunDirectory, data: FederatedData, is_new: bool, overwrite: bool = False) -> "Driver":
        experiment = assemble(data)
        if not is_new:
            resuming.check_same_inputs(directory, experiment, data)
        check_disk(experiment, directory)
        return cls(directory, data, experiment, is_new, overwrite)

    @property
    def config(self) -> Config:
        return self.experiment.config

    def steps(self, backend: Backend) -> Generator[Step, None, None]:
        """Run to the end, yielding after each round. Closing this early leaves a run that can be resumed."""
        self.experiment = self.experiment.with_config(backend.resolve(self.config))
        if self.is_new:
            results.create_run(self.directory, self.experiment, self.data, self.overwrite)
        with ownership.driving(self.directory.path), self.directory.recording_failure():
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

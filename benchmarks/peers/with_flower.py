"""FedAvg in Flower's simulation engine, with one Ray actor for each core."""

import functools
import sys
import time

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import nn
from workload import Workload


@functools.cache
def resident(folder: str) -> tuple[Workload, nn.Module]:
    work = Workload(folder)
    return work, work.model()


def simulate(folder: str) -> None:
    client_app, server_app = ClientApp(), ServerApp()
    work, model = resident(folder)
    population, cohort = len(work.offsets) - 1, len(work.cohorts[0])

    @client_app.train()
    def train(message: Message, context: Context) -> Message:
        work, model = resident(folder)
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        size = work.train(model, int(context.node_config["partition-id"]))
        reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": size})}
        return Message(RecordDict(reply), reply_to=message)

    @server_app.main()
    def serve(grid: Grid, context: Context) -> None:
        ends: list[float] = []
        strategy = FedAvg(cohort / population, 0.0, min_train_nodes=cohort, min_available_nodes=population)
        result = strategy.start(
            grid,
            ArrayRecord(model.state_dict()),
            len(work.cohorts),
            evaluate_fn=lambda *_: ends.append(time.perf_counter()),
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())
        work.report(model, ends)

    run_simulation(server_app, client_app, population, backend_config={"client_resources": {"num_cpus": 1}})


if __name__ == "__main__":
    import with_flower  # by name, so that each actor keeps one resident model

    with_flower.simulate(sys.argv[1])

"""raysim as a trainable in your own Ray Tune experiment.

python examples/own_tuner.py
"""

from pathlib import Path

from ray import tune

import raysim


def main(storage: Path = Path("runs")) -> tune.Result:
    tuner = tune.Tuner(
        raysim.trainable("quickstart", {"rounds": 10, "data.validation": 0.1}),
        param_space={"client.lr": tune.grid_search([0.001, 0.1])},
        tune_config=tune.TuneConfig(metric="validation_accuracy", mode="max", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(storage.absolute())),
    )
    return tuner.fit().get_best_result()


if __name__ == "__main__":
    with raysim.session():  # or your own ray.init()
        best = main()
    print(best.config, best.metrics["validation_accuracy"])

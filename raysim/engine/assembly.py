"""Building an `Experiment` from a config: the method, the models that it names, and the parts around it."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from raysim.algorithms.base import Algorithm, Setup
from raysim.algorithms.checks import check_hooks
from raysim.algorithms.messages import CLIENT_MODEL, GLOBAL_MODEL
from raysim.config.methods import Method, find_configured_method
from raysim.config.schema import Config
from raysim.config.tasks import find_task_traits
from raysim.core import metric_names
from raysim.core.environment import isolated
from raysim.core.errors import ConfigError, error_context
from raysim.core.notices import notify, silence_notices
from raysim.core.secrecy import Secret
from raysim.data.clients.layout import Block, DataLayout
from raysim.data.description import Description, Trace
from raysim.data.federated import FederatedData
from raysim.engine.activation_check import check_model_returns_logits
from raysim.engine.coupling import detect_batch_coupling
from raysim.engine.experiment import Experiment, scores_personal_models
from raysim.engine.label_checks import check_labels_do_not_fit_head
from raysim.engine.loss_shapes import fit_loss_shapes
from raysim.engine.model_checks import check_frozen_batch_norm
from raysim.engine.model_specs import build_model_spec
from raysim.engine.parts import Parts, build_parts
from raysim.engine.recipe import check_recipe_suits
from raysim.engine.work.messages import ModelVersion
from raysim.engine.work.traffic import Traffic
from raysim.metrics.base import Metrics
from raysim.models.building import build_redrawn, build_seeded
from raysim.models.starts import StartingWeights
from raysim.runs import codec
from raysim.runs.outcomes.stopping import StoppingMetric
from raysim.storage import usercode
from raysim.tasks.base import Task
from raysim.training.batches import check_augmentation
from raysim.training.client_code import ClientCode
from raysim.training.model_spec import ModelSpec
from raysim.training.named_parts import NamedParts

SAMPLE_EXAMPLES = 10


def assemble(
    config: Config,
    data: FederatedData,
    *,
    task: Task,
    description: Description,
    metrics: Metrics,
    start: StartingWeights | None,
    secret: Secret,
) -> tuple[Experiment, nn.Module]:
    """Build and check a run's method, models and parts. Returns them with the run's module, which `reassemble` needs.

    `description` is that of the inputs as the starting weights expect them.
    """
    method = find_configured_method(config)
    sample = _take_sample(data.clients)
    check_augmentation(config, description, sample)
    setup = _make_early_setup(config, task, description, data, sample)
    with isolated(config.resources), error_context(f"while setting up {method.name}"):
        algorithm = construct_algorithm(method, setup)
        check_hooks(algorithm)

        builders = algorithm.models()
        model, module = build_model_spec(builders[GLOBAL_MODEL], setup, start, sample)
        if not data.is_replayed:  # a stored run goes on as it began
            check_model_returns_logits(module, setup)
            check_labels_do_not_fit_head(module, setup)
        models = {GLOBAL_MODEL: model}
        for name in sorted(builders.keys() - {GLOBAL_MODEL}):  # only the run's model has starting weights
            models[name], _ = build_model_spec(builders[name], setup, None, sample)
        trained_model = models.get(CLIENT_MODEL, model)
        setup = replace(setup, client_code=fit_loss_shapes(setup, trained_model, sample))
        algorithm.setup = _complete_setup(setup, models, trained_model, data)
        check_frozen_batch_norm(algorithm, models)
        algorithm.check_model(module)
        check_recipe_suits(algorithm.setup)

        parts = build_parts(method, algorithm, module, data.trace, secret)
        traffic = Traffic.of(parts, parts.sent(trained_model.weights), ModelVersion(None), {}, asked=1)
        algorithm.setup = replace(algorithm.setup, update_bytes=traffic.update)
        if parts.sends and algorithm.is_personal():
            notify(f"Under {method.name}, part of the global model never trains. Judge it by its personal_… metrics.")
        _check_server_state(method, algorithm, parts, model, trained_model)
        client_bytes = _count_client_state_bytes(method, algorithm, parts, trained_model)
    experiment = Experiment(
        algorithm=algorithm,
        parts=parts,
        models=models,
        client_bytes=client_bytes,
        largest_client=int(data.clients.sizes.max()),
        sample=sample,
        sources=usercode.collect_sources(*config.code().values()),
        metrics=metrics,
        watched=_find_watched_metric(config, metrics, scores_personal_models(type(algorithm), config)),
        public=data.public.index if data.public else None,
        example_sources=data.example_sources,
    )
    return experiment, module


def reassemble(experiment: Experiment, config: Config, module: nn.Module, trace: Trace | None) -> Experiment:
    """Build the method and the parts anew, from a config in which more is decided. The models are kept."""
    method = find_configured_method(config)
    # `assemble` has given the notices.
    with silence_notices(), isolated(config.resources), error_context(f"while setting up {method.name}"):
        algorithm = construct_algorithm(method, replace(experiment.setup, config=config))
        algorithm.check_model(module)
        parts = build_parts(method, algorithm, module, trace, experiment.parts.secret)
    return replace(experiment, algorithm=algorithm, parts=replace(parts, train_calls=experiment.parts.train_calls))


def _take_sample(clients: DataLayout) -> Block:
    """Return the first training examples, with repeats if there are too few."""
    index = clients.index
    positions = [number % index.examples for number in range(SAMPLE_EXAMPLES)]
    return clients.gather_spans([index.span(position, position + 1) for position in positions])


def _make_early_setup(
    config: Config, task: Task, description: Description, data: FederatedData, sample: Block
) -> Setup:
    """Return what a method's constructor gets, before the method has named its models."""

    def build_default_module() -> nn.Module:
        return build_model_spec(config.model.name, setup, None, sample)[1]

    setup: Setup = Setup(
        config=config,
        task=task,
        data=description,
        clients=data.clients.index.clients,
        examples=data.clients.index.examples,
        parts=NamedParts(build_default_module, description),  # built only if the constructor asks for a part
        public=data.public.index.examples if data.public else 0,
        client_code=ClientCode.load(config.client),
    )
    return setup


def _complete_setup(setup: Setup, models: dict[str, ModelSpec], trained_model: ModelSpec, data: FederatedData) -> Setup:
    """Return the setup with what is known once the models have been built."""
    return replace(
        add_trained_model(setup, trained_model),
        task=detect_batch_coupling(setup, trained_model, data),
        initial_weights={name: model.weights for name, model in models.items()},
    )


def add_trained_model(setup: Setup, trained_model: ModelSpec) -> Setup:
    """Return the setup with the parts, the constructor and the size of the model that clients train."""
    build = trained_model.build
    build_random = partial(build_redrawn, build) if setup.config.model.find_module() else build
    return replace(
        setup,
        parts=NamedParts(partial(build_seeded, build, setup.config.seed, setup.data), setup.data),
        fresh=partial(build_seeded, build_random, data=setup.data),
        model_bytes=trained_model.weights.nbytes,
    )


def construct_algorithm(method: Method, setup: Setup) -> Algorithm:
    settings = method.settings(**setup.config.algorithm.model_extra or {})
    algorithm: Algorithm = method.load()(settings, setup)
    return algorithm


def _check_server_state(
    method: Method, algorithm: Algorithm, parts: Parts, model: ModelSpec, trained_model: ModelSpec
) -> None:
    """Refuse a server state that no checkpoint could hold."""
    _count_stored_bytes(algorithm.init_server(model.weights), f"{method.name}'s server state")
    _count_stored_bytes(parts.init_server(parts.sent(trained_model.weights)), "the server's state")


def _count_client_state_bytes(method: Method, algorithm: Algorithm, parts: Parts, trained_model: ModelSpec) -> int:
    """Return the bytes of disk that the method and the stages take for one client."""
    weights = trained_model.weights
    method_bytes = _count_stored_bytes(algorithm.init_client(weights), f"{method.name}'s client state")
    stage_bytes = _count_stored_bytes(parts.init_client(parts.sent(weights)) or None, "a client's state")
    return method_bytes + stage_bytes + algorithm.stored_bytes()


def _count_stored_bytes(state: Any, name: str) -> int:
    """Return the size of a state on disk. One that cannot be stored is refused, under this name."""
    return 0 if state is None else len(codec.encode(state, state, name))


def _find_watched_metric(config: Config, metrics: Metrics, is_personal: bool) -> StoppingMetric | None:
    name = config.stopping.metric
    if not name:
        return None
    mode = config.stopping.mode or find_task_traits(config.task).find_mode(name)
    metric = metrics.get(metric_names.get_base_metric(name))
    if not mode and metric:
        mode = metric.mode
    if not mode:
        raise ConfigError(f"stopping.mode: say whether {name} is better at its max or its min.")
    return StoppingMetric(metric_names.make_metric_key(name, "validation", is_personal), mode)

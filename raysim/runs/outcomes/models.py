"""A stored run's models as modules: the final one, a checkpoint's, the best, or a client's own."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import safetensors.torch
from torch import nn

from raysim.algorithms.base import Algorithm, Setup, evaluated_model
from raysim.config.methods import find_method
from raysim.core.catalog import MODELS
from raysim.core.environment import CPU, isolated, seed_globals
from raysim.core.errors import ConfigError, DataError, suggest
from raysim.core.randomness import derive_seed
from raysim.core.weights import Weights
from raysim.data.clients.blocks import Examples
from raysim.data.federated import prepare
from raysim.data.replay import Replay
from raysim.models.bases import base_of
from raysim.models.building import build_seeded, load_tensors
from raysim.models.freezing import frozen_tensors, input_type
from raysim.models.hub import family_for
from raysim.models.probing import first_that_runs
from raysim.models.starts import read_weights
from raysim.models.tasks import find_task
from raysim.models.transfer import transfer
from raysim.models.zoo import builder
from raysim.runs import codec
from raysim.runs.checkpoints import Checkpoints
from raysim.runs.client_store import ClientStore
from raysim.runs.same_data import check_same_data
from raysim.runs.starts import start_of
from raysim.training.client import Client
from raysim.training.equipment import Workshop
from raysim.training.flat_model import FlatModel
from raysim.training.named_parts import NamedParts
from raysim.training.trainers.chain import Chain
from raysim.training.workload import Workload

if TYPE_CHECKING:
    from raysim.runs.run import Run

log = logging.getLogger("raysim")


def model_of(run: "Run", round: int | Literal["best"] | None, client: str | int | None) -> nn.Module:
    directory, module = run.directory, _built(run)
    module.eval()
    if client is None and not run.record.get("global_model", True):
        raise ConfigError(f"{run.location} has no global model, only its clients' own. Name a client.")
    base = _put_base(run, module) if run.record.get("base") else frozenset()
    if client is None and round is None and run.status == "finished":
        try:
            load_tensors(module, safetensors.torch.load(directory.intact(directory.model_file).read_bytes()), base)
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            raise DataError(f"cannot load {directory.model_file}: {error}") from None
        return module
    if (run.record.get("init") or base) and frozen_tensors(module).keys() - base:
        module.load_state_dict(read_weights(directory.intact(directory.frozen_file)), strict=False)
    weights = _global_weights(run, round) if client is None else _personal(run, module, round, str(client))
    if isinstance(weights, nn.Module):
        return weights.eval()
    FlatModel(module).load(weights)
    for parameter in module.parameters():
        parameter.data = parameter.data.clone()  # as separate tensors, like any other model's
    return module


def _put_base(run: "Run", module: nn.Module) -> frozenset[str]:
    """From where the run got it. Returns its tensors' names."""
    settings = run.model_settings
    start = start_of(settings, family_for(run.data))
    base = base_of(module, transfer(start, module, run.data) if start else None)
    if base.fingerprint != run.record["base"]:
        raise DataError(
            f"model.init: {run.location} stores only what it trained, and {start.origin if start else 'the seed'} no "
            "longer gives the frozen base that it began on. Set model.init to a copy of that, or to an earlier "
            "revision as OWNER/NAME@REVISION. A random base needs the libraries' versions that run.json lists."
        )
    return base.names


def _built(run: "Run", seed: int | None = None) -> nn.Module:
    given, configuration = run.model_settings, run.record.get("model_configuration")
    name = None if configuration else run.record["model"] or run.config.model.name
    build = builder(name, given.norm, run.data, given.trainable, configuration, run.record.get("habits"), given)
    return build_seeded(build, run.settings["seed"] if seed is None else seed, run.data)


def _global_weights(run: "Run", round: int | Literal["best"] | None) -> Weights:
    checkpoints = Checkpoints(run.directory.checkpoints)
    kept = checkpoints.rounds()
    if round == "best" and (round := run.best["round"]) not in kept:
        run.directory.fetched(checkpoints.best_file(int(round)))
        return checkpoints.best(int(round))
    if not kept or round not in (None, *kept):
        raise ConfigError(f"{run.path} has no such checkpoint. It keeps the rounds {kept}; see checkpoint.keep.")
    chosen = kept[-1] if round is None else int(round)
    if round is None:
        log.warning("%s is %s, so this is the model of round %d, its newest checkpoint.", run.path, run.status, chosen)
    run.directory.fetched(checkpoints.weights_file(chosen))
    return checkpoints.weights(chosen)


def _personal(run: "Run", module: nn.Module, round: int | Literal["best"] | None, name: str) -> Weights | nn.Module:
    config, method = run.config, find_method(run.config.algorithm.name)
    kind: type[Algorithm] = method.load()
    if not (kind.is_personal() or config.evaluation.finetune):
        raise ConfigError(f"client: {method.name} keeps no personal models. Leave it out for the global model.")
    last = run.final.get("round")
    if run.status != "finished" or (run.best["round"] if round == "best" else round) not in (None, last):
        raise ConfigError("client: personal models are kept for the last round of a finished run, and for no other.")
    names = [str(each) for each in run.client_results["client"][: run.partition["clients"]]]
    if name not in names:
        raise ConfigError(f"client: {run.location} has no client {name!r}. {suggest(name, names[:1000])}")
    run.directory.pull_bulk()
    store, checkpoints = ClientStore(run.directory.client_state), Checkpoints(run.directory.checkpoints)
    store.open_at(run.final["round"])
    if not checkpoints.fits_clients(run.final["round"], store.checksums):
        raise DataError(f"Client state is missing from {run.directory.client_state}, or damaged.")
    parts = NamedParts(partial(_built, run), run.data)
    setup = Setup(
        config, find_task(config.task), run.data, len(names), run.partition["examples"], parts, partial(_built, run)
    )
    algorithm, weights = kind(method.settings(**config.algorithm.model_extra or {}), setup), _global_weights(run, last)
    if algorithm.model_names()[1] is not None:
        raise ConfigError(f"client: {method.name}'s clients have another network than the run's, which is not rebuilt.")
    algorithm.check_model(module)
    state, content = algorithm.init_client(weights), store.read("state", names.index(name))
    if content is None:
        log.warning("The client %s has never trained, so its model comes from its initial state.", name)
    state = state if content is None else codec.decode(content, state)
    if not (kind.personalizes() or config.evaluation.finetune):
        return algorithm.personal_model(weights, state)
    with isolated(config.resources):
        message = algorithm.broadcast(checkpoints.state(run.final["round"], algorithm.init_server(weights)))
        return evaluated_model(algorithm, _client(run, algorithm, module, names.index(name), weights, message), state)


def _client(run: "Run", algorithm: Algorithm, module: nn.Module, number: int, weights: Weights, message: Any) -> Client:
    """As the last evaluation met it, on the plain path. That needs the run's data again."""
    config, task = run.config, algorithm.setup.task
    choose = None if config.model.name in MODELS else partial(first_that_runs, config.model.name)
    data = prepare(config, regression=task.regression, choose=choose, replay=Replay.of(run.record))
    check_same_data(run.record, data)
    workshop = Workshop(partial(_built, run), frozen_tensors(module), task, run.data, CPU, input_type(module))
    if public := data.public:
        workshop.public = Examples([public.gathered([public.index.client_span(0)])]).without_labels
    examples = Examples([data.clients.gathered([data.clients.index.client_span(number)])])
    key = (run.final["round"], number, "personal")
    seed_globals(derive_seed(config.seed, "globals", *key), CPU)
    return Client(
        Workload.of(config), workshop, Chain("plain", workshop, False).submit, examples, key, weights, message
    )

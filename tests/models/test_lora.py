"""Adapters, against a plain peft loop, and the ways to save memory, against runs without them."""

import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import raysim
from raysim.config.methods import BUILT_IN
from raysim.core.randomness import derive_seed
from raysim.data.clients.blocks import Examples
from raysim.data.clients.layout import Block
from raysim.engine.launch.planning import draft_plan
from raysim.engine.preparation import prepare_data
from raysim.engine.transport.serialization import pack, unpack
from raysim.training.batches import draw_epochs
from tests import tiny
from tests.support import StopAfter, outcome, write_splits

TEXTS = tiny.sentences(10)


def sentences(tmp_path, family="gpt2", **model):
    data = {"source": write_splits(tmp_path / "data", train={"text": TEXTS}, test={"text": TEXTS}), "max_tokens": 12}
    return tiny.config(tiny.save(tmp_path / "model", family) | model, data, client={"lr": 0.3, "batch_size": 3})


def classified(tmp_path, **model):
    model = tiny.save(tmp_path / "model", "bert") | {"lora": {"rank": 2}} | model
    return tiny.config(model, tiny.labelled(tmp_path / "data")[0], client={"lr": 0.1, "batch_size": 4})


def stored(run):
    return safetensors.torch.load_file(run.path / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "targets", "freeze_a"), [("gpt2", ["c_attn"], False), ("llama", ["q_proj", "mlp.up_proj"], True)]
)
def test_a_clients_round_is_a_plain_peft_loop(train, tmp_path, family, targets, freeze_a):
    lora = {"rank": 2, "alpha": 6, "targets": targets, "freeze_a": freeze_a}
    config = sentences(tmp_path, family, lora=lora) | {"partition": {"clients": 1}}
    run = train(config, {"client.optimizer": "adam", "client.lr": 0.01})
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    plain = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, fan_in_fan_out=family == "gpt2")
    )
    base.load_state_dict(
        {name: value for name, value in run.model(round=0).state_dict().items() if "lora_A" in name}, strict=False
    )
    trained = [p for name, p in base.named_parameters() if p.requires_grad and not (freeze_a and "lora_A" in name)]
    optimizer, tokenizer = (
        torch.optim.Adam(trained, 0.01),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "model", pad_token="<pad>"),
    )
    ten_examples = Examples([Block(torch.zeros(10), torch.zeros(10))])
    rows = prepare_data(run.config).clients.rows[
        next(draw_epochs(ten_examples, derive_seed(0, "local", 1, 0, 1), False))[0]
    ]
    for start in range(0, 10, 3):
        batch = tokenizer(
            [f"<s> {TEXTS[row]} </s>" for row in rows[start : start + 3]], padding=True, return_tensors="pt"
        )
        optimizer.zero_grad()
        plain(**batch, labels=batch["input_ids"].where(batch["attention_mask"] == 1, -100)).loss.backward()
        optimizer.step()
    # Adam magnifies the rounding of a small gradient. This is a two-hundredth of one step.
    torch.testing.assert_close(run.model().state_dict(), base.state_dict(), atol=5e-5, rtol=0)
    assert all("lora_" in name for name in stored(run))
    assert run.metrics["bytes_up"][1] == 4 * sum(p.numel() for p in trained)


def test_only_adapters_and_the_head_are_stored_and_the_base_is_held_to_its_fingerprint(train, tmp_path):
    config = classified(tmp_path, lora={"rank": 2, "freeze_a": True})
    run = train(config)
    kept = {
        name
        for file in run.path.rglob("*.safetensors")
        if file.stem in ("model", "frozen")
        for name in safetensors.torch.load_file(file)
    }
    assert {name.split(".")[-3] if "lora" in name else name for name in kept} == {
        "lora_A",
        "lora_B",
        "classifier.weight",
        "classifier.bias",
    }
    whole = run.model().state_dict()
    torch.testing.assert_close(run.model(round=1).state_dict(), whole, rtol=0, atol=0)
    shutil.copytree(tmp_path / "model", tmp_path / "copy")
    tiny.save(tmp_path / "model", "bert", initializer_range=0.2)
    with pytest.raises(raysim.DataError, match="no longer gives the frozen base"):
        raysim.load(run.path).model()
    torch.testing.assert_close(raysim.load(run.path, {"model.init": tmp_path / "copy"}).model().state_dict(), whole)


def test_a_run_with_adapters_resumes_to_the_same_bits_and_starts_another(train, tmp_path):
    config = classified(tmp_path) | {"rounds": 2, "checkpoint": {"every": 1}}
    with pytest.raises(KeyboardInterrupt):
        train(config, out=tmp_path / "stopped", callback=StopAfter(1))
    run = raysim.resume(tmp_path / "stopped", progress=False, report=False)
    assert outcome(run) == outcome(train(config))
    later = train(config, {"model.init": run.path, "model.lora": None, "rounds": 0})
    assert later.final["test_loss"] == pytest.approx(run.final["test_loss"], rel=1e-5)


def test_adapters_suit_the_zoo_and_leave_batch_norm_still(train):
    settings = {"rounds": 1, "data.limit": 64, "model.name": "resnet11", "model.lora": {"rank": 1, "targets": "3"}}
    run = train("quickstart", settings | {"partition.clients": 2, "server.cohort": 2, "partition.kind": "iid"})
    before, after = run.model(round=0).state_dict(), run.model().state_dict()
    assert {name for name in before if not before[name].equal(after[name])} == stored(run).keys()
    assert not any("running" in name for name in stored(run))


def test_a_target_that_matches_nothing_is_refused(train, tmp_path):
    with pytest.raises(raysim.ConfigError, match=r"model\.lora\.targets: 'querry'.*Did you mean query"):
        train(classified(tmp_path, lora={"targets": ["value", "querry"]}))


# These need a network of their own, widths to cut, or norm layers that train.
NO_PLAIN_MODEL = ("fedgkt", "heterofl", "fedbn", "flower", "vertical")
PRIVATE = {"privacy.noise_multiplier": 0.1, "privacy.seed": 0, "data.classes": ["no", "yes", "maybe"]}
PARTS = [
    {
        "compression.kind": "topk",
        "compression.share": 0.9,
        "adversary.kind": "sign_flip",
        "adversary.share": 0.34,
        "aggregation.rule": "median",
    },
    PRIVATE | {"model.lora.freeze_a": True, "secure": True},
    PRIVATE | {"privacy.unit": "example"},
    {"asynchrony.kind": "fedbuff", "asynchrony.buffer": 2},
    {"selection.kind": "oort", "devices.seconds_per_example": 0.1, "server.cohort": 2},
]
METHODS = [{"algorithm.name": name} for name in BUILT_IN if name not in NO_PLAIN_MODEL]
QUICK = ("scaffold", "fedrep", "moon", "feddf")


@pytest.mark.parametrize(
    "changes",
    [*PARTS, *(pytest.param(one, marks=[pytest.mark.slow] * (one["algorithm.name"] not in QUICK)) for one in METHODS)],
    ids=lambda changes: str(next(iter(changes.values()))),
)
def test_adapters_train_under_any_method_stage_and_schedule(train, tmp_path, changes):
    config, name = classified(tmp_path), changes.get("algorithm.name", "fedopt")
    changes = changes | ({"data.public": 0.2} if BUILT_IN[name].traits.needs_public_data else {})
    config["partition"], config["diagnostics"] = {"clients": 3} if name != "centralized" else {}, {}
    run = train(config, changes | {"resources.path": "plain"})
    client = 0 if BUILT_IN[name].load().is_personal() else None
    trained, published = (
        run.model(client=client).state_dict(),
        safetensors.torch.load_file(tmp_path / "model/model.safetensors"),
    )
    assert any(value.any() for key, value in trained.items() if "lora_B" in key)
    base = {key.rpartition("bert.")[2].replace(".base_layer", ""): value for key, value in trained.items()}
    assert all(base[key].equal(value) for key, value in published.items())


@pytest.mark.parametrize("changes", [{"client.micro_batch_size": 2}, {"model.gradient_checkpointing": True}], ids=str)
@pytest.mark.parametrize("kind", [sentences, classified])
def test_saving_memory_keeps_the_result(train, tmp_path, kind, changes):
    config = kind(tmp_path, lora=True)
    run, usual = train(config, changes), train(config)
    assert any(getattr(layer, "gradient_checkpointing", False) for layer in run.model().modules()) == (
        "model.gradient_checkpointing" in changes
    )
    torch.testing.assert_close(stored(run), stored(usual), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", [sentences, classified])
def test_a_base_in_bf16_moves_the_adapter_as_one_in_float32_does(train, tmp_path, kind):
    def change(run):
        start = run.model(round=0).state_dict()
        return torch.cat([(value - start[name]).flatten() for name, value in stored(run).items()])

    # A new head would be drawn in bf16, so both start from a saved one.
    train(config := kind(tmp_path, lora=True), {"rounds": 0}).export(tmp_path / "start", merge=True)
    config = [config, {"model.name": str(tmp_path / "start"), "client.lr": 0.01}]
    run, usual = train(config, {"model.frozen_dtype": "bf16"}), train(config)
    kinds = {(p.requires_grad, p.dtype) for p in run.model().parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert 0 < (change(run) - change(usual)).norm() < 0.1 * change(usual).norm()


def test_a_micro_batch_is_the_most_that_the_model_sees_in_training(train):
    seen = set()

    def model(input_shape, num_classes):
        module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, num_classes))
        module.register_forward_pre_hook(lambda layer, given: seen.add(len(given[0]) * layer.training))
        return module

    train("quickstart", {"rounds": 1, "model.name": model, "client.micro_batch_size": 5, "algorithm.name": "fedsam"})
    assert max(seen) == 5


def test_workers_compute_on_the_memory_that_the_base_came_in(tmp_path):
    config = raysim.load_config(sentences(tmp_path, "gpt2", lora=True))
    packed = pack(draft_plan(config, prepare_data(config)).experiment)
    experiments = [unpack(packed) for _ in range(2)]
    first, second = (each.model.model_cache(each.setup, torch.device("cpu")).plain.model.module for each in experiments)
    weights = [module.transformer.h[0].mlp.c_fc.weight for module in (first, second)]
    assert weights[0].data_ptr() == weights[1].data_ptr() in [buffer.ctypes.data for buffer in packed.buffers]
    assert first.lm_head.weight is first.transformer.wte.weight


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, {"lora": None, "trainable": "last_layer"}], ids=["lora", "features"])
def test_the_bits_are_the_same_on_ray(warm_ray, train, tmp_path, monkeypatch, model):
    config = classified(tmp_path, **model) | {"resources": {"group_clients": 1}}
    tiny.save(tmp_path / "model", "roberta", hidden_size=64)
    run = train(config, workers=2)
    monkeypatch.setenv("RAYSIM_CACHE", str(tmp_path / "cache"))
    assert outcome(run) == outcome(train(config))

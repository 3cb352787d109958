"""Each page's commands and scripts, run in order in an empty folder. They are made shorter, and need no download."""

import pandas as pd
import pytest
from local_cluster import autoscaling_cluster

from tests import sequences, tiny
from tests.manual.pages import PAGES, blocks, commands_of, file_named_by
from tests.manual.reader import ON_DIGITS, SHORTER, Reader
from tests.support import ROOT, cached_model

HAS_ITS_OWN_TEST = (
    "docs/compare-methods.md",
    "docs/segment-images.md",
    "docs/predict-survival.md",
    "docs/port-a-script.md",
    "docs/compare-sites.md",
)


def with_language_models(reader, request):
    cached_model("distilbert/distilgpt2")
    cached_model("timm/resnet18.a1_in1k")
    posts = pd.DataFrame({"text": tiny.sentences(20), "author": ["ann", "bo"] * 10})
    posts.to_parquet(reader.folder / "posts.parquet")
    reader.settings["where_to_begin/stackoverflow"] = ["rounds=1", "server.cohort=1", "diagnostics.every=0"]
    reader.settings["where_to_begin/cifar10"] = [*ON_DIGITS, "server.cohort=2", "diagnostics.every=0"]


def with_tiny_hub_models(reader, request):
    folder = reader.folder
    for recipe, family in (("text", "bert"), ("images", "vit"), ("chat", "llama")):
        tiny.save(folder / family, family)
        reader.settings[f"fine_tuning/{recipe}"] = [f"model.name={folder / family}", "rounds=1", "server.cohort=2"]
    reader.settings["fine_tuning/text"] += ["partition.clients=2"]
    reader.instead |= {"sentence-transformers/all-MiniLM-L6-v2": folder / "bert", "=cifar10": "=digits"}
    texts = list(enumerate(tiny.sentences(20)))
    tiny.json_lines(folder / "reviews.jsonl", [{"text": text, "label": at % 2} for at, text in texts])
    tiny.json_lines(folder / "chats.jsonl", [{"prompt": "a b", "completion": t, "topic": at % 2} for at, t in texts])


def with_tiny_sequence_models(reader, request):
    folder = reader.folder
    encoder = sequences.save_encoder(folder / "encoder")["name"]
    flan = sequences.save_encoder_decoder(folder / "flan")["name"]
    reader.settings["fine_tuning/entities"] = [f"model.name={encoder}", "rounds=1"]
    reader.settings["fine_tuning/seq2seq"] = [f"model.name={flan}", "rounds=1"]
    tiny.json_lines(
        folder / "tweets.jsonl", sequences.as_rows(sequences.tagged_columns(20) | {"section": [*"ab"] * 10})
    )
    (folder / "e2e").mkdir()
    for split, count in (("train", 20), ("test", 2)):
        tiny.json_lines(folder / "e2e" / f"{split}.jsonl", sequences.as_rows(sequences.paired_columns(count)))


def with_a_cluster(reader, request):
    reader.instead["http://127.0.0.1:8265"] = request.getfixturevalue("cluster").url
    # Its nodes only claim to have GPUs.
    (reader.folder / "short.yaml").write_text("{base: quickstart, rounds: 2, resources.gpus_per_worker: 0}")
    reader.instead["quickstart"] = "short.yaml"


def with_digits_for_femnist(reader, request):
    data = ["data.label=label", "data.client=null", "data.max_clients=null"]
    reader.settings["topologies"] = [*SHORTER["study"], *data, "axes.method={flat: {}, gossip: {algorithm: gossip}}"]


PREPARED = {
    "docs/compare-shapes.md": with_digits_for_femnist,
    "docs/choose-a-model.md": with_language_models,
    "docs/fine-tune.md": with_tiny_hub_models,
    "docs/tag-and-generate-text.md": with_tiny_sequence_models,
    "docs/use-a-cluster.md": with_a_cluster,
}


@pytest.fixture
def cluster(monkeypatch):
    with autoscaling_cluster(1, cpus=1) as started:
        for name, value in started.client_environment.items():
            monkeypatch.setenv(name, value)
        yield started


def has_examples(page):
    scripts = [block for block in blocks(page, "python") if not file_named_by(block)]
    return scripts or any(words[0] == "raysim" for words in commands_of(page))


@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page) and page not in HAS_ITS_OWN_TEST])
def test_a_reader_can_follow_the_page(page, warm_ray, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    reader = Reader(tmp_path, capsys)
    if page in PREPARED:
        PREPARED[page](reader, request)
    reader.follow(page)

"""The names of built-in data sets, models and tasks, known without importing their code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HubDataset:
    repository: str
    input: str
    label: str
    client: str | None = None


HUB_DATASETS = {
    "cifar10": HubDataset("uoft-cs/cifar10", "img", "label"),
    "cifar100": HubDataset("uoft-cs/cifar100", "img", "fine_label"),
    "mnist": HubDataset("ylecun/mnist", "image", "label"),
    "fashion_mnist": HubDataset("zalando-datasets/fashion_mnist", "image", "label"),
    "femnist": HubDataset("flwrlabs/femnist", "image", "character", "writer_id"),
}
DATASETS = ("digits", *HUB_DATASETS)

MODELS_WITH_NORM = ("resnet18", "resnet50_cifar", "resnet8", "resnet49", "resnet55")
MODELS = ("linear", "mlp", "small_cnn", "feddyn_cnn", "squeezenet1_0", *MODELS_WITH_NORM)

TASKS = ("classification", "regression")

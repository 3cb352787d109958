"""An attack's `attack.json`, `reconstruction.png` and tensors."""

import statistics
from collections.abc import Sequence
from typing import Any

import safetensors.torch
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from raysim.config.protection_schema import PrivacyConfig
from raysim.config.schema import Config
from raysim.inversion.attack import AttackPlan, Findings
from raysim.inversion.scoring import Recovered, psnr
from raysim.reporting.figures import encoded, styled
from raysim.runs.directory import AttackDirectory
from raysim.runs.run import Run
from raysim.storage.usercode import describe

MAX_COLUMNS, MAX_SHOWN = 10, 40
_STRIP_SHARES = (0, 0.002, 0.005, 0.02, 0.05, 0.15, 0.4, 1)
_INCHES = 1.15


def write_attack(directory: AttackDirectory, run: Run, plan: AttackPlan, findings: Findings, overwrite: bool) -> None:
    images, settings = findings.images, plan.settings
    kept_round = run.directory.newest_checkpoint() if settings.round is None else settings.round
    record: dict[str, Any] = {
        "status": "finished",
        "psnr": statistics.fmean(image.psnr for image in images),
        "baseline_psnr": statistics.fmean(image.baseline_psnr for image in images),
        "run": run.location,
        "round": kept_round,
        "settings": settings.model_dump(),
        "defence": _defences(plan.experiment.config),
        "images": [
            {
                name: getattr(image, name)
                for name in ("victim", "index", "label", "attacker_label", "psnr", "baseline_psnr")
            }
            for image in images
        ],
        "victims": findings.victims,
    }
    sent = f"a {settings.steps}-step update" if settings.steps else "one gradient"
    sent += f" of {settings.batch_size} images" * (settings.batch_size > 1)
    title = f"From {sent}, at round {kept_round}: {record['psnr']:.1f} dB (flat grey: {record['baseline_psnr']:.1f} dB)"
    with styled():
        figure = _figure(images[:MAX_SHOWN], "\n".join(filter(None, [title, record["defence"]])))
        picture = encoded(figure, "png")
    tensors = {
        name + "s": torch.stack([getattr(image, name) for image in images]) for name in ("original", "reconstruction")
    }
    files = {directory.picture.name: picture, directory.tensors_file.name: safetensors.torch.save(tensors)}
    directory.create(files, record, overwrite)


def _defences(config: Config) -> str | None:
    notes = [defence_note(config.privacy)]
    notes += [f"The update was compressed by {describe(kind)}."] if (kind := config.compression.kind) else []
    notes += ["This is the update before secure aggregation would mask it."] * bool(config.secure)
    return " ".join(filter(None, notes)) or None


def defence_note(privacy: PrivacyConfig) -> str | None:
    if not privacy.is_on:
        return None
    if privacy.unit == "example":
        return f"Under DP-SGD, with each gradient clipped to {privacy.clip:g}, and σ = {privacy.noise_multiplier:g}."
    if privacy.noise_at == "client":
        return (
            f"The victim clipped its update to {privacy.clip:g}, and added noise with σ = {privacy.noise_multiplier:g}."
        )
    return "This run adds noise only to the sum, which does not hide a single update from the server."


def _figure(images: Sequence[Recovered], title: str) -> Figure:
    columns = max(len(_STRIP_SHARES), min(len(images), MAX_COLUMNS))
    blocks = -(-len(images) // columns)
    figure = Figure((columns * _INCHES + 0.3, (2 * blocks + 1) * (_INCHES + 0.27) + 0.6), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left")
    grid = figure.subplots(2 * blocks + 1, columns, squeeze=False)
    for axes in grid.flat:
        axes.set_visible(False)
    for place, image in enumerate(images):
        block, column = divmod(place, columns)
        _show(grid[2 * block, column], image.original, f"grey: {image.baseline_psnr:.1f} dB", "original" * (not column))
        _show(grid[2 * block + 1, column], image.reconstruction, f"{image.psnr:.1f} dB", "recovered" * (not column))
    first, last = images[0], max(images[0].stages)
    stages = sorted({min(first.stages, key=lambda at: abs(at - share * last)) for share in _STRIP_SHARES})
    for column, at in enumerate(stages):
        caption = f"iteration {at:,}\n{psnr(first.stages[at], first.original):.1f} dB"
        _show(grid[-1, column], first.stages[at], caption, "the first, emerging" * (not column))
    return figure


def _show(axes: Axes, image: Tensor, caption: str, row_name: str) -> None:
    axes.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set(visible=True, frame_on=False, xticks=[], yticks=[])
    axes.set_xlabel(caption, fontsize=8.5)
    axes.set_ylabel(row_name, fontsize=8.5)

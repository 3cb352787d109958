"""Standardising each client by its own training rows, for a baseline in which the clients share nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from raysim.data.caching.decoded import NO_CLIENT, Decoded
from raysim.data.clients.layout import Layout
from raysim.data.describing import scaled_inputs, usable_moments
from raysim.data.description import Description, packed_scales, unpacked_scales
from raysim.data.encoding.features import Encoding
from raysim.data.scales import ClientScales, moments_by_client


def with_scales_by_client(description: Description, clients: Layout) -> Description:
    """Return the description with each client's own means and deviations. What it scales itself is then left as is."""
    clients = replace(clients, data=_keeping_missing_numbers(clients.data))

    def chunks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for number in clients.index.span(0, len(clients.rows)).blocks:
            examples = clients.block(number).inputs
            places = number * clients.index.block_rows + np.arange(len(examples))
            yield examples, np.searchsorted(clients.offsets, places, side="right") - 1

    inputs = list(description.inputs)
    moments = []
    for place, scaled in scaled_inputs(description, clients.data):
        part = inputs[place]
        moments.append(usable_moments(part, *moments_by_client(scaled, chunks, clients.index.clients)))
        inputs[place] = replace(part, mean=[0.0] * scaled.channels, std=[1 / part.scale] * scaled.channels)
    if not moments:
        return description
    means, deviations = np.concatenate(moments, axis=2)
    names = map(str, clients.client_names())
    by_client = {name: packed_scales(mean, std) for name, mean, std in zip(names, means, deviations, strict=True)}
    return replace(description.with_inputs(inputs), by_client=by_client)


def standardised_by_client(data: Decoded, description: Description, layouts: Sequence[Layout]) -> Decoded:
    """Return the data with the description's scales. `layouts` say which client holds each row."""
    assert description.by_client
    owners = np.full(len(data.labels), NO_CLIENT, np.int32)
    for layout in layouts:
        owners[layout.rows] = layout.owners_of(layout.rows)
    means, deviations = np.stack(list(map(unpacked_scales, description.by_client.values())), axis=1)
    inputs = [scaled for _, scaled in scaled_inputs(description, data)]
    return replace(_keeping_missing_numbers(data), client_scales=ClientScales(inputs, means, deviations, owners))


def _keeping_missing_numbers(data: Decoded) -> Decoded:
    return data.encoded_by(data.encoding.keeping_missing_numbers()) if isinstance(data.encoding, Encoding) else data

"""LG-FedAvg (Liang et al. 2020): the head is shared, and each client keeps its own body.

client   y = (its own body, x's head) trains as a whole;   it sends the head's Δ

The authors start from a model that FedAvg has trained. Give that run as `model.init`.
"""

from raysim.algorithms.personal.fedper import FedPer


class LGFedAvg(FedPer):
    sends = "head"
    fixed_work = True

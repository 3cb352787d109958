"""FedBABU (Oh et al. 2022): only the body trains, behind one head that stays as it began.

client   the body of x trains alone;   it sends the body's Δ

The personal model is x after `evaluation.finetune`, which is on by default.
"""

import raysim


class FedBABU(raysim.Algorithm):
    traits = raysim.Algorithm.traits.but(
        defaults={"evaluation.finetune": {"epochs": 1}},
        search_ranges={"client.lr": (0.01, 3), "evaluation.finetune.lr": (1e-3, 0.3)},
    )
    sends = "body"
    draws_globally = False
    fixed_work = True

    def train_client(self, client: raysim.Client, state: None) -> raysim.ClientUpdate:
        return raysim.ClientUpdate(client.train(mask=self.part("body")))

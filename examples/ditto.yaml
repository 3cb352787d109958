# Ditto on digits, where each client sees few classes.
base: quickstart
rounds: 20
partition: {kind: dirichlet, alpha: 0.1}
algorithm: {name: "ditto.py:Ditto", pull: 0.1}

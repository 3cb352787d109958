# challenges/centralized_ranges for two cores.
extends: challenges/centralized_ranges
base: small/centralized
tune_on: {rounds: 3}

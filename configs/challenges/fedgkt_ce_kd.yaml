# Cagnasso et al.: FedGKT with the server loss KD + 0.5·CE.
base: fedgkt_ce.yaml
algorithm: {server_kd_weight: 1, server_ce_weight: 0.5}

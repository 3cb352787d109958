# Nguyen et al. 2022: SqueezeNet on FEMNIST by writer, FedAdam.
# The limit leaves about the paper's 348 training writers. The rates are a choice.
rounds: 1050
data: {source: femnist, client: writer_id, holdout: clients, test: 0.011, limit: 94656}
partition: {kind: natural}
model: {name: squeezenet1_0}
client: {lr: 0.01, batch_size: 10}
server: {optimizer: adam, cohort: 10}

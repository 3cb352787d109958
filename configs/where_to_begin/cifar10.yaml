# Nguyen et al. 2022: SqueezeNet on CIFAR-10, Dirichlet 0.1, FedAdam.
# The paper does not give its tuned rates; these are a choice.
rounds: 1000
data: {source: cifar10}
partition: {kind: dirichlet, scheme: per_client, alpha: 0.1, clients: 100, test_clients: 20}
model: {name: squeezenet1_0}
client: {lr: 0.01, batch_size: 32}
server: {optimizer: adam, cohort: 10}

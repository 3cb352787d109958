"""FedAvg as most people first write it: one process, with PyTorch's default threads."""

from workload import from_arguments, now

work = from_arguments()
server, local = work.model(), work.model()
ends = [now()]
for cohort in work.cohorts:
    totals, examples = dict.fromkeys(server.state_dict(), 0), 0
    for client in cohort:
        local.load_state_dict(server.state_dict())
        size = work.train(local, client)
        examples += size
        for name, value in local.state_dict().items():
            totals[name] = totals[name] + size * value
    server.load_state_dict({name: total / examples for name, total in totals.items()})
    ends.append(now())
work.report(server, ends)

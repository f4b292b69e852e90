"""HDSD in plain PyTorch, with no Lightning, logging or checkpoint: the floor for `training.py`.

It shares no training code with the package, so its accuracy is an independent check too.
"""

import math

import torch
import torch.nn.functional as F


def learn(train, train_labels, test, test_labels, text, task_sizes, settings):
    """Return the accuracy over all seen classes after each task. `settings` are the run's, by flag name."""
    width, batch, samples = train.shape[1], settings["data.batch_size"], settings["mechanisms.replay.samples"]
    sparse = settings["mechanisms.sparse.weight"] * settings["mechanisms.sparse.beta"]
    centre = settings["mechanisms.centre.weight"] * settings["mechanisms.centre.xi"] / 2
    ranks = [math.ceil(size / settings["mechanisms.hlm.classes_per_rank"]) for size in task_sizes]
    start = torch.nn.Linear(sum(ranks), width).weight @ torch.nn.Linear(width, sum(ranks)).weight
    u, sigma, vt = torch.linalg.svd(start.detach())
    general, fixed = torch.zeros(width, width, requires_grad=True), torch.eye(width)
    means, factors, accuracies = [], [], []

    def modulate(x, up, down, scale):
        return F.linear(x, fixed.add(general, alpha=0.5)).add(F.linear(F.linear(x, down) * scale, up), alpha=0.5)

    for task, own in enumerate(torch.arange(sum(ranks)).split(ranks)):
        old, seen = len(means), len(means) + task_sizes[task]
        rows = (train_labels >= old) & (train_labels < seen)
        x, y, before = train[rows], train_labels[rows], general.detach().clone()
        counts, new_means = y.bincount(), torch.stack([x[y == label].mean(0) for label in range(old, seen)])
        prior = torch.cat([torch.full((old,), samples / max(old, 1)), counts[old:]]).log()
        up, down = (u[:, own] * sigma[own]).requires_grad_(), vt[own].requires_grad_()
        hlm = up, down, settings["mechanisms.hlm.base"] ** -(task + 1)
        groups = [{"params": [general]}, {"params": [up, down], "lr": settings["model.hierarchical_lr"]}]
        optimizer = torch.optim.Adam(groups, lr=settings["model.lr"], fused=True)
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, settings["model.milestones"])

        for _ in range(settings["model.epochs"] + task * settings["model.extra_epochs"]):
            batches = torch.randperm(len(x)).split(batch)
            centres = modulate(new_means, *hlm).detach()
            if old:
                each, order = math.ceil(samples / old), torch.randperm(old)
                drawn = [torch.addmm(means[k], torch.randn(each, width), factors[k].T) for k in order.tolist()]
                fake_x = torch.stack(drawn, dim=1).flatten(0, 1)[:samples].tensor_split(len(batches))
                fake_y = order.repeat(each)[:samples].tensor_split(len(batches))
            for step, real in enumerate(batches):
                inputs, labels = x[real], y[real]
                all_inputs = torch.cat([inputs, fake_x[step]]) if old else inputs
                all_labels = torch.cat([labels, fake_y[step]]) if old else labels
                features = modulate(all_inputs, *hlm)
                logits = 100 * F.linear(features, text[:seen]) / features.norm(dim=1, keepdim=True)
                spread = (features[: len(real)] - centres[labels - old]).square().sum(1) / counts[labels]
                loss = F.cross_entropy(logits + prior, all_labels) + sparse * general.abs().sum()
                optimizer.zero_grad()
                (loss + centre * spread.mean()).backward()
                optimizer.step()
            schedule.step()

        with torch.no_grad():
            fixed += 0.5 * hlm[2] * up @ down
            if task:
                change = general - before
                gamma = change.abs() / change.abs().max() + settings["mechanisms.fusion.offset"]
                keep = gamma <= gamma.quantile(settings["mechanisms.fusion.quantile"])
                general.copy_(before + change * gamma.clamp(max=1) * keep)
            for label, mean in zip(range(old, seen), new_means, strict=True):
                means.append(mean)
                factors.append(torch.linalg.cholesky(x[y == label].double().T.cov() + 1e-4 * torch.eye(width)).float())
            rows = test_labels < seen
            guesses = F.linear(F.linear(test[rows], fixed + 0.5 * general), text[:seen]).argmax(1)
            accuracies.append(100 * (guesses == test_labels[rows]).double().mean().item())
    return accuracies

"""A PyTorch job whose phases draw known powers."""

import pytest

torch = pytest.importorskip("torch")

DATA, FORWARD, BACKWARD, OPTIMIZER = PHASES = ["train.data", "train.forward", "train.backward", "train.optimizer"]
LOADS = {DATA: (0.04, 120), FORWARD: (0.06, 550), BACKWARD: (0.12, 680), OPTIMIZER: (0.02, 350)}
ON = {"phases": True, "clock": "sync"}


class Job:
    """Each part of it draws its own power."""

    def __init__(self, bench, scale=1.0):
        job, self.bench, self.scale = self, bench, scale

        class Batches(torch.utils.data.Dataset):
            def __len__(self):
                return 10**6

            def __getitem__(self, index):
                job.work(DATA)
                return torch.nn.Identity()(torch.ones(2))  # as a transform would

        class Model(torch.nn.Linear):
            def forward(self, batch):
                job.work(FORWARD)
                output = super().forward(batch)
                if output.requires_grad:
                    output.register_hook(lambda _: job.work(BACKWARD))
                return output

        self.loader, self.model = torch.utils.data.DataLoader(Batches()), Model(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters())

    def work(self, phase):
        seconds, watts = LOADS[phase]
        self.bench.work(self.scale * seconds * self.bench.random.uniform(0.9, 1.1), watts)

    def backward(self, batch):
        self.model(batch).sum().backward()

    def update(self):
        self.work(OPTIMIZER)
        self.optimizer.step()

    def train(self, steps):
        for _, batch in zip(range(steps), self.loader, strict=False):
            self.backward(batch)
            self.update()

"""A training torchmetric of any kind has each batch once, though a worker is killed."""

import os
import signal
import warnings

import mishaps
import pytest
import torch
import torchmetrics
from ledgers import BATCH, InLightning, Ledger, ManualLedger, Recipe

import hogwild

pytestmark = [pytest.mark.integration, pytest.mark.timeout(600), pytest.mark.usefixtures("shm")]

SAMPLES, EPOCHS = 48, 3
WAYS = {
    "shared": (Ledger, 0, {}), "validating in epochs": (Ledger, 5, {}), "own parts": (ManualLedger, 0, {}),
    "local steps": (Ledger, 0, {"local_steps": 3}),
}  # fmt: skip


@pytest.mark.parametrize(
    ("when", "victims", "workers"),
    [("in a batch", [1], 2), ("at an epoch's start", [0, 1], 2), ("in validation", [0], 2), ("in a batch", [0], 1)],
)
@pytest.mark.parametrize(("base", "every", "options"), WAYS.values(), ids=WAYS)
def test_whenever_it_is_reset(base, every, options, when, victims, workers, tmp_path):
    class Measured(base):
        def __init__(self, recipe):
            super().__init__(recipe)
            self.at_start, self.at_end, self.never = (torchmetrics.CatMetric() for _ in range(3))
            self.matrix = torchmetrics.ConfusionMatrix("multiclass", num_classes=SAMPLES)
            self.tracker = torchmetrics.MetricTracker(torchmetrics.CatMetric(), maximize=True)
            self.validated = torchmetrics.MetricTracker(torchmetrics.SumMetric(), maximize=True)
            self.after_steps = torchmetrics.SumMetric()

        def die(self, place, is_due=True):
            is_due = is_due and (place, self.current_epoch) == (when, 1) and hogwild.rank() in victims
            if is_due and mishaps.first_time(tmp_path, f"killed-{hogwild.rank()}"):
                os.kill(os.getpid(), signal.SIGKILL)

        def on_train_epoch_start(self):
            self.die("at an epoch's start")
            self.at_start.reset()
            self.tracker.increment()

        def on_train_batch_end(self, _, ids, __):
            self.after_steps.update(len(ids))

        def training_step(self, ids, index):
            self.die("in a batch", index >= 6)
            for each in (self.at_start, self.at_end, self.never, self.tracker):
                each.update(ids)
            self.matrix.update(ids, ids)
            return super().training_step(ids, index)

        def validation_step(self, *_):
            self.validated.increment()
            self.validated.update(self.global_step)
            self.die("in validation")

        def on_train_epoch_end(self):
            lists = (each.compute().long().bincount() for each in (self.at_start, self.at_end, self.never))
            counts = [each.tolist() for each in (*lists, self.matrix.compute().diagonal())]
            counts += self.tracker.compute_all().sort().values.tolist()
            validated = self.validated.compute_all().tolist() if self.validated.n_steps else []
            counts += self.after_steps.compute().item(), validated
            torch.save(counts, tmp_path / f"counts-{self.current_epoch}-{hogwild.rank()}")
            self.at_end.reset()
            self.matrix.reset()

    def work():
        warnings.filterwarnings("ignore", "the state of the optimizers is not kept")
        InLightning.train(recipe, Measured)

    recipe = Recipe(tmp_path, SAMPLES, EPOCHS, every=every, shuffle=True, options=options)
    recipe.each_batch = lambda _: mishaps.line_up(tmp_path)
    hogwild.launch(work, workers=workers, dir=tmp_path / "run")
    assert len(list(tmp_path.glob("killed-*"))) == len(victims)
    for file in sorted(tmp_path.glob("counts-*")):
        epochs = int(file.name.split("-")[1]) + 1
        expected = [*([count] * SAMPLES for count in (1, 1, epochs, 1)), *[list(range(SAMPLES))] * epochs]
        steps = SAMPLES // BATCH // workers
        expected += epochs * SAMPLES, list(range(every or steps, steps * epochs + 1, every or steps))
        assert torch.load(file) == expected, file.name
    assert len(list(tmp_path.glob("counts-*-0"))) == EPOCHS

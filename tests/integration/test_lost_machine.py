"""Lightning bookmarks no epoch whose batches a table has lost. A row counts its batch's steps."""

import lightning as L
import pytest
import torch
from support import cli
from torch.utils.data import DataLoader

import hogwild
from hogwild.lightning import HogwildStrategy

pytestmark = [pytest.mark.integration, pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore:.*was restored")]

BATCHES, EPOCHS = 10, 3


@pytest.mark.parametrize(("shards", "epoch"), [(1, 1), (1, EPOCHS - 1), (2, EPOCHS - 1)])
def test_a_loss_at_an_epochs_end_is_an_error_and_the_next_start_repeats_it(serve, shards, epoch):
    servers, due = [serve("--checkpoint-every", 0) for _ in range(shards)], {"save", "lose"}
    address = ",".join(each.address for each in servers)

    class Ledger(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.rows, self.dense = hogwild.Embedding(BATCHES, 1, std=0.0), torch.nn.Parameter(torch.zeros(1))

        def training_step(self, ids, index):
            if (self.current_epoch, index) == (epoch, 4) and "save" in due:
                due.remove("save")
                assert cli("checkpoint", "--address", address).returncode == 0
            return -self.rows(ids).sum() - self.dense.sum()

        def on_train_epoch_end(self):
            if self.current_epoch == epoch and "lose" in due:
                due.remove("lose")
                servers[-1].lose_memory()
                servers[-1].start()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def fit():
        trainer = L.Trainer(
            strategy=HogwildStrategy(address=address), max_epochs=EPOCHS, accelerator="cpu", logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip
        trainer.fit(module := Ledger(), DataLoader(range(BATCHES)))
        return module.state_dict()["rows.weight"].flatten().tolist()

    with pytest.raises(hogwild.HogwildError, match="Start the worker again"):
        fit()
    counts = fit()
    assert min(counts) == EPOCHS and max(counts) < EPOCHS + shards
